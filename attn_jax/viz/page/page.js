const MOST_LINES = 600; // with no token chosen, only the strongest links are drawn
const FAINTEST = 0.01; // weight that gets a line
const STRONGEST = 4; // tokens that the footer names
const THUMBNAIL = 64;
const SIDES = ["queries", "keys"];
const HEADINGS = {
  cross: ["output tokens", "input tokens"],
  encoder: ["input tokens", "input tokens"],
  decoder: ["output tokens", "the decoder's inputs"],
};

const byId = (id) => document.getElementById(id);
const range = (count) => [...Array(count).keys()];
const opposite = (side) => (side === "keys" ? "queries" : "keys");
const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const { maps, start, model, texts } = JSON.parse(byId("data").textContent);

// What the reader chose. It outlasts a kind with fewer layers or heads. Null heads are all of them.
const choice = { kind: start.kind, layer: start.layer, heads: start.head === null ? null : [start.head] };
// Each is a token's side and index, or null. The pinned one wins, so that scrolling cannot lose it.
const attended = { pinned: null, pointed: null };
let middles = null; // of each side's rows, in pixels: a long word takes several lines

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The weights

async function unpack(map) {
  const text = atob(map.weights);
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();
  map.weights = map.bytes === 2 ? new Uint16Array(buffer) : new Uint8Array(buffer);
  map.top = 256 ** map.bytes - 1;
}

function weight({ shape, weights, top }, layer, head, query, key) {
  const root = weights[((layer * shape[1] + head) * shape[2] + query) * shape[3] + key] / top;
  return root * root;
}

// The choice, as far as this kind has it.
function view() {
  const map = maps[choice.kind];
  const heads = range(map.shape[1]).filter((head) => choice.heads?.includes(head) ?? true);
  return { map, heads, layer: Math.min(choice.layer, map.shape[0] - 1) };
}

// The mean over the chosen heads, between a token and each one of the other side.
function means({ side, index }) {
  const { map, layer, heads } = view();
  return map[opposite(side)].map((_, other) => {
    const [query, key] = side === "queries" ? [index, other] : [other, index];
    return heads.reduce((sum, head) => sum + weight(map, layer, head, query, key), 0) / heads.length;
  });
}

// The places of the weights that reach `least`, the largest first.
function ranked(weights, least) {
  return range(weights.length).filter((index) => weights[index] >= least).sort((a, b) => weights[b] - weights[a]);
}

function colour(head, lightness) {
  const hue = 255 + (360 * head) / maps[choice.kind].shape[1];
  if (lightness) return `oklch(${lightness} 0.16 ${hue})`;
  return `light-dark(${colour(head, 0.54)}, ${colour(head, 0.74)})`;
}

// The parts of the page

function showTexts() {
  byId("title").textContent = model ? `Attention in ${model}` : "Attention";
  document.title = [byId("title").textContent, ...texts.slice(0, 1).map(([, text]) => text.slice(0, 80))].join(": ");
  for (const [name, text] of texts) {
    byId("texts").append(element("dt", {}, name), element("dd", { dir: "auto" }, text));
  }
}

function showKind(kind) {
  const [before, map, { pinned }] = [maps[choice.kind], maps[kind], attended];
  // A pin follows its text, which may be on the other side now.
  const side = pinned && [pinned.side, opposite(pinned.side)].find((side) => same(map[side], before[pinned.side]));
  Object.assign(attended, { pinned: side ? { side, index: pinned.index } : null, pointed: null });
  choice.kind = byId("kind").value = kind;
  const [layers, heads] = map.shape;
  byId("layer").replaceChildren(...range(layers).map((layer) => new Option(layer)));
  byId("heads").replaceChildren(...range(heads).map(headButton));
  SIDES.forEach((side, column) => {
    byId(`${side}-heading`).lastChild.textContent = HEADINGS[kind][column];
    byId(side).replaceChildren(...map[side].map(tokenRow));
    makeTabStop(byId(side), byId(side).children[attended.pinned?.side === side ? pinned.index : 0]);
  });
  showOverview();
  measure();
  draw();
}

function headButton(head) {
  const button = element("button", { title: "Switch this head; with Shift or a double click, see it alone" }, head);
  button.style.setProperty("--colour", colour(head));
  button.onclick = (event) => {
    const { heads } = view();
    if (event.shiftKey) choose({ heads: [head] });
    else choose({ heads: heads.includes(head) ? heads.filter((other) => other !== head) : [...heads, head] });
  };
  button.ondblclick = () => choose({ heads: [head] });
  return button;
}

// A line break or a tab would otherwise be a blank row.
const visible = (token) => token.replace(/\p{Cc}/gu, (character) => JSON.stringify(character).slice(1, -1));

function tokenRow(token) {
  const text = element("span", { className: "token", dir: "auto" }, visible(token));
  return element("li", { tabIndex: -1, role: "option" }, text, element("span", { className: "weight" }));
}

function showOverview() {
  if (!byId("glance").open) return;
  const { map, layer } = view();
  const [layers, heads] = map.shape;
  const cell = (title, changes, content) =>
    element("button", { title, ariaLabel: title, tabIndex: -1, onclick: () => choose(changes) }, content);
  map.cells ??= range(layers).flatMap((layer) => [
    cell(`layer ${layer}, all heads`, { layer, heads: null }, layer),
    ...range(heads).map((head) => cell(`layer ${layer}, head ${head}`, { layer, heads: [head] }, thumbnail(map, layer, head))),
  ]);
  byId("overview").style.gridTemplateColumns = `22px repeat(${heads}, minmax(0, 110px))`;
  byId("overview").replaceChildren(...["", ...range(heads)].map((head) => element("span", {}, head)), ...map.cells);
  makeTabStop(byId("overview"), map.cells[layer * (heads + 1)]);
}

// Each pixel is the largest weight that it covers, so that a thin line survives in a long text.
function thumbnail(map, layer, head) {
  const [, , queries, keys] = map.shape;
  const [width, height] = [Math.min(keys, THUMBNAIL), Math.min(queries, THUMBNAIL)];
  const peaks = new Float32Array(width * height);
  for (let query = 0; query < queries; query++) {
    for (let key = 0; key < keys; key++) {
      const at = Math.floor((query * height) / queries) * width + Math.floor((key * width) / keys);
      peaks[at] = Math.max(peaks[at], weight(map, layer, head, query, key));
    }
  }
  const canvas = element("canvas", { width, height });
  const pen = canvas.getContext("2d");
  const image = pen.createImageData(width, height);
  const largest = Math.max(...peaks, 1e-9);
  peaks.forEach((peak, at) => (image.data[4 * at + 3] = 255 * Math.sqrt(peak / largest)));
  pen.putImageData(image, 0, 0);
  Object.assign(pen, { globalCompositeOperation: "source-in", fillStyle: colour(head, 0.62) });
  pen.fillRect(0, 0, width, height);
  return canvas;
}

// Whether the rows have moved.
function measure() {
  const before = middles;
  const top = byId("lines").offsetTop;
  const middle = (row) => row.offsetTop - top + row.offsetHeight / 2;
  middles = Object.fromEntries(SIDES.map((side) => [side, [...byId(side).children].map(middle)]));
  return !same(before, middles);
}

// Drawing

function choose(changes) {
  Object.assign(choice, changes);
  draw();
}

function attend(changes) {
  const shown = () => [attended.pinned, attended.pinned ?? attended.pointed];
  const before = shown();
  Object.assign(attended, changes);
  if (!same(before, shown())) drawToken();
}

function draw() {
  drawControls();
  byId("resting").replaceChildren();
  drawToken();
}

function drawControls() {
  const { map, layer, heads } = view();
  const columns = map.shape[1] + 1;
  byId("layer").value = layer;
  [...byId("heads").children].forEach((button, head) => (button.ariaPressed = heads.includes(head)));
  map.cells?.forEach((button, cell) => {
    const head = (cell % columns) - 1;
    const chosen = head < 0 ? heads.length === columns - 1 : heads.includes(head);
    button.ariaPressed = Math.floor(cell / columns) === layer && chosen;
  });
}

// All that pointing changes. The picture of every link is costly, so it is kept, and only hidden.
function drawToken() {
  const token = attended.pinned ?? attended.pointed;
  const weights = token && view().heads.length ? means(token) : [];
  for (const side of SIDES) drawRows(side, token, token?.side === side ? [] : weights);
  drawFooter(token, weights);
  if (!token && !byId("resting").firstChild) byId("resting").innerHTML = lines(allLinks());
  byId("resting").style.opacity = token ? 0 : 1;
  byId("active").innerHTML = token ? lines(linksOf(token)) : "";
}

function drawRows(side, token, weights) {
  [...byId(side).children].forEach((row, index) => {
    const [active, text] = [same(token, { side, index }), weights[index]?.toFixed(3) ?? ""];
    const selected = String(active && attended.pinned !== null);
    row.classList.toggle("active", active);
    if (row.ariaSelected !== selected) row.ariaSelected = selected;
    row.dataset.weight = weights[index] ?? 0;
    if (row.lastChild.textContent === text) return;
    row.lastChild.textContent = text;
    row.lastChild.classList.toggle("slight", Number(text) < 0.02);
    row.style.setProperty("--share", `${100 * Number(text)}%`);
  });
}

// In a long text the strongest links end off the screen, so they are named, and lead there.
function drawFooter(token, weights) {
  [byId("hint").hidden, byId("readout").hidden, byId("unpin").hidden] = [!!token, !token, !attended.pinned];
  byId("footer").classList.toggle("pinned", attended.pinned !== null);
  if (!token) return;
  const { map, heads } = view();
  const side = opposite(token.side);
  const link = (side, index, ...more) => {
    const onclick = () => {
      byId(side).children[index].scrollIntoView({ block: "center" });
      byId(side).children[index].focus({ focusVisible: true });
    };
    const name = element("bdi", {}, visible(map[side][index]));
    return element("button", { title: "Go to this token", tabIndex: attended.pinned ? 0 : -1, onclick }, name, ...more);
  };
  byId("strongest").replaceChildren(
    element("b", {}, link(token.side, token.index)),
    heads.length ? (side === "keys" ? " attends to " : " gets attention from ") : " has no weights: choose a head.",
    heads.length && !weights.some((weight) => weight >= 0.005) ? "no token to speak of. " : "",
    ...ranked(weights, 0.005).slice(0, STRONGEST).flatMap((index) => [link(side, index, " ", element("small", {}, weights[index].toFixed(2))), " "]),
    element("small", {}, heads.length > 1 ? `mean of ${heads.length} heads` : ""),
  );
}

// One for each head.
function linksOf(token) {
  const { map, layer, heads } = view();
  return map[opposite(token.side)].flatMap((_, other) => {
    const [query, key] = token.side === "queries" ? [token.index, other] : [other, token.index];
    return heads.map((head) => ({ head, query, key, strength: weight(map, layer, head, query, key) }));
  });
}

// Each query's strongest, by the mean of the heads and in the colour of the one that adds most.
function allLinks() {
  const { map, layer, heads } = view();
  const each = Math.max(2, Math.floor(MOST_LINES / map.queries.length));
  return map.queries.flatMap((_, query) => {
    const weights = means({ side: "queries", index: query });
    return ranked(weights, FAINTEST).slice(0, each).map((key) => {
      const of = (head) => weight(map, layer, head, query, key);
      return { head: heads.reduce((a, b) => (of(b) > of(a) ? b : a)), query, key, strength: weights[key] };
    });
  });
}

// As SVG, which holds numbers alone, and none of the user's text.
function lines(links) {
  const line = ({ head, query, key, strength }) =>
    `<line x2="100%" y1="${middles.queries[query]}" y2="${middles.keys[key]}" style="stroke:${colour(head)}"
      stroke-opacity="${(strength ** 0.7).toFixed(3)}"/>`;
  return links.filter((link) => link.strength >= FAINTEST).sort((a, b) => a.strength - b.strength).map(line).join("");
}

// The pointer and the keyboard

// Tab stops once in a list or a grid, however long. The arrows move inside it.
function makeTabStop(group, item) {
  group.querySelector('[tabindex="0"]')?.setAttribute("tabindex", -1);
  item?.setAttribute("tabindex", 0);
}

function moveFocus(event, items, steps) {
  const step = { Home: -Infinity, End: Infinity, ...steps }[event.key];
  if (step === undefined) return;
  event.preventDefault();
  items[Math.max(0, Math.min(items.length - 1, items.indexOf(event.target) + step))].focus();
}

function listenToTokens(side) {
  const list = byId(side);
  const tokenOf = ({ target }) => {
    const index = [...list.children].indexOf(target.closest("li"));
    return index < 0 ? null : { side, index };
  };
  const pin = (token) => token && attend({ pinned: same(token, attended.pinned) ? null : token, pointed: token });
  // On moving, not on entering: rows that the keyboard scrolls under a still pointer must not win.
  list.onpointermove = (event) => event.pointerType === "touch" || attend({ pointed: tokenOf(event) });
  list.onpointerleave = () => attend({ pointed: null });
  list.onclick = (event) => pin(tokenOf(event));
  list.addEventListener("focusin", (event) => {
    if (!tokenOf(event)) return;
    makeTabStop(list, event.target);
    if (event.target.matches(":focus-visible")) event.target.scrollIntoView({ block: "nearest" });
    attend({ pointed: tokenOf(event) });
  });
  list.addEventListener("focusout", (event) => event.relatedTarget?.matches("li") || attend({ pointed: null }));
  list.onkeydown = (event) => {
    if (event.altKey || event.metaKey) return;
    if (event.key === "Enter" || event.key === " ") {
      event.preventDefault();
      pin(tokenOf(event));
    } else if (event.key === (side === "queries" ? "ArrowRight" : "ArrowLeft")) {
      event.preventDefault();
      const rows = byId(opposite(side)).children;
      rows[Math.min(tokenOf(event).index, rows.length - 1)].focus();
    } else {
      moveFocus(event, [...list.children], { ArrowUp: -1, ArrowDown: 1, PageUp: -15, PageDown: 15 });
    }
  };
}

function unpin() {
  // The footer's buttons are about to go, and the focus would fall to the top of the page.
  if (attended.pinned && byId("readout").contains(document.activeElement)) {
    byId(attended.pinned.side).children[attended.pinned.index].focus({ preventScroll: true });
  }
  attend({ pinned: null });
}

function switchTheme() {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
}

function fit() {
  const controls = byId("controls");
  const covered = getComputedStyle(controls).position === "sticky" ? controls.getBoundingClientRect().height : 0;
  document.documentElement.style.setProperty("--controls", `${covered}px`);
  document.documentElement.style.setProperty("--footer", `${byId("footer").offsetHeight}px`);
  if (measure()) draw();
}

showTexts();
await Promise.all(Object.values(maps).map(unpack));
byId("kind").append(...Object.keys(maps).map((kind) => new Option(kind)));
byId("kind").onchange = (event) => showKind(event.target.value);
byId("layer").onchange = (event) => choose({ layer: Number(event.target.value) });
byId("all").onclick = () => choose({ heads: null });
byId("theme").onclick = switchTheme;
byId("unpin").onclick = unpin;
addEventListener("keydown", (event) => event.key === "Escape" && unpin());
SIDES.forEach(listenToTokens);
byId("overview").addEventListener("focusin", (event) => makeTabStop(byId("overview"), event.target));
byId("overview").onkeydown = (event) => {
  const { cells, shape } = view().map;
  moveFocus(event, cells, { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -shape[1] - 1, ArrowDown: shape[1] + 1 });
};
byId("glance").ontoggle = () => {
  showOverview();
  drawControls();
};
// Beside the tokens it starts open. Above them it would push them off the screen.
const wide = matchMedia("(min-width: 860px)");
(wide.onchange = () => (byId("glance").open = wide.matches))();
showKind(start.kind);
const sizes = new ResizeObserver(fit);
["controls", "queries", "keys", "footer"].forEach((id) => sizes.observe(byId(id)));
addEventListener("resize", fit);
