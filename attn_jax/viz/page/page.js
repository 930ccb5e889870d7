const ROW = 22; // as --row in page.css
const WIDTH = 180;
const MOST_LINES = 2000; // with no token chosen, only the strongest links are drawn
const THUMBNAIL = 64;

const byId = (id) => document.getElementById(id);
const range = (count) => [...Array(count).keys()];
const maps = JSON.parse(byId("data").textContent);
const view = { map: null, layer: 0, heads: new Set(), active: null };

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function unpack(map) {
  const text = atob(map.weights);
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();
  map.weights = map.bytes === 2 ? new Uint16Array(buffer) : new Uint8Array(buffer);
  map.top = 256 ** map.bytes - 1;
}

function weight(layer, head, query, key) {
  const { shape, weights, top } = view.map;
  const root = weights[((layer * shape[1] + head) * shape[2] + query) * shape[3] + key] / top;
  return root * root;
}

const colour = (head) => `oklch(0.58 0.16 ${255 + (360 * head) / view.map.shape[1]})`;

function showKind(kind) {
  view.map = maps[kind];
  const [layers, heads] = view.map.shape;
  Object.assign(view, { layer: Math.min(view.layer, layers - 1), heads: new Set(range(heads)), active: null });
  byId("layer").replaceChildren(...range(layers).map((layer) => new Option(layer)));
  byId("heads").replaceChildren(...range(heads).map(headButton));
  for (const side of ["queries", "keys"]) {
    byId(side).replaceChildren(...view.map[side].map((token, index) => tokenRow(side, token, index)));
  }
  const cells = range(layers).flatMap((layer) => [
    element("span", {}, layer),
    ...range(heads).map((head) => thumbnail(layer, head)),
  ]);
  byId("overview").style.gridTemplateColumns = `18px repeat(${heads}, minmax(0, 110px))`;
  byId("overview").replaceChildren(...["", ...range(heads)].map((head) => element("span", {}, head)), ...cells);
  draw();
}

function update(changes) {
  Object.assign(view, changes);
  draw();
}

function headButton(head) {
  const button = element("button", { title: "Click to switch; double-click for this head alone" }, head);
  button.style.setProperty("--colour", colour(head));
  button.onclick = () => {
    if (!view.heads.delete(head)) view.heads.add(head);
    draw();
  };
  button.ondblclick = () => update({ heads: new Set([head]) });
  return button;
}

function tokenRow(side, token, index) {
  const parts = [element("span", { className: "token" }, token), element("span", { className: "weight" })];
  const row = element("li", { tabIndex: 0, title: token }, ...parts);
  row.onmouseenter = row.onfocus = () => update({ active: { side, index } });
  row.onmouseleave = row.onblur = () => {
    if (view.active?.side === side && view.active.index === index) update({ active: null });
  };
  return row;
}

// Each pixel is the largest weight that it covers, so that a thin line survives in a long text.
function thumbnail(layer, head) {
  const [, , queries, keys] = view.map.shape;
  const [width, height] = [Math.min(keys, THUMBNAIL), Math.min(queries, THUMBNAIL)];
  const peaks = new Float32Array(width * height);
  for (let query = 0; query < queries; query++) {
    for (let key = 0; key < keys; key++) {
      const at = Math.floor((query * height) / queries) * width + Math.floor((key * width) / keys);
      peaks[at] = Math.max(peaks[at], weight(layer, head, query, key));
    }
  }
  const canvas = element("canvas", { width, height });
  const pen = canvas.getContext("2d");
  const image = pen.createImageData(width, height);
  const largest = Math.max(...peaks, 1e-9);
  peaks.forEach((peak, at) => (image.data[4 * at + 3] = 255 * (peak / largest) ** 0.7));
  pen.putImageData(image, 0, 0);
  Object.assign(pen, { globalCompositeOperation: "source-in", fillStyle: colour(head) });
  pen.fillRect(0, 0, width, height);
  const title = `layer ${layer}, head ${head}`;
  const onclick = () => update({ layer, heads: new Set([head]) });
  return element("button", { title, ariaLabel: title, onclick }, canvas);
}

function draw() {
  const heads = view.map.shape[1];
  byId("layer").value = view.layer;
  [...byId("heads").children].forEach((button, head) => (button.ariaPressed = view.heads.has(head)));
  byId("overview").querySelectorAll("button").forEach((button, cell) => {
    button.ariaPressed = Math.floor(cell / heads) === view.layer && view.heads.has(cell % heads);
  });
  drawNumbers("queries");
  drawNumbers("keys");
  drawLines();
}

function drawNumbers(side) {
  const { active, layer, heads } = view;
  [...byId(side).children].forEach((row, index) => {
    const shown = active && active.side !== side && heads.size;
    const pair = side === "keys" ? [active?.index, index] : [index, active?.index];
    const mean = shown ? [...heads].reduce((sum, head) => sum + weight(layer, head, ...pair), 0) / heads.size : 0;
    row.classList.toggle("active", active?.side === side && active.index === index);
    row.style.setProperty("--share", `${100 * mean}%`);
    row.lastChild.textContent = shown ? mean.toFixed(3) : "";
    row.dataset.weight = mean;
  });
}

function drawLines() {
  const { active, layer, heads } = view;
  const [, , queries, keys] = view.map.shape;
  const among = (side, count) => (active?.side === side ? [active.index] : range(count));
  const links = [];
  for (const head of heads) {
    for (const query of among("queries", queries)) {
      for (const key of among("keys", keys)) {
        const strength = weight(layer, head, query, key);
        if (strength > (active ? 0.002 : 0.02)) links.push({ head, query, key, strength });
      }
    }
  }
  const canvas = byId("lines");
  const height = ROW * Math.max(queries, keys);
  const scale = Math.min(devicePixelRatio, 16000 / height); // browsers limit a canvas's size
  Object.assign(canvas, { width: WIDTH * scale, height: height * scale });
  canvas.style.height = `${height}px`;
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.lineWidth = 2;
  const colours = range(view.map.shape[1]).map(colour);
  for (const link of links.sort((a, b) => b.strength - a.strength).slice(0, MOST_LINES).reverse()) {
    pen.strokeStyle = colours[link.head];
    pen.globalAlpha = link.strength / (active ? 1 : Math.sqrt(heads.size));
    pen.beginPath();
    pen.moveTo(0, (link.query + 0.5) * ROW);
    pen.lineTo(WIDTH, (link.key + 0.5) * ROW);
    pen.stroke();
  }
}

function switchTheme() {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
}

await Promise.all(Object.values(maps).map(unpack));
byId("kind").append(...Object.keys(maps).map((kind) => new Option(kind)));
byId("kind").onchange = (event) => showKind(event.target.value);
byId("layer").onchange = (event) => update({ layer: Number(event.target.value) });
byId("all").onclick = () => update({ heads: new Set(range(view.map.shape[1])) });
byId("theme").onclick = switchTheme;
showKind(byId("kind").value);
