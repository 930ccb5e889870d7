const MOST_LINES = 600; // with no token chosen, only the strongest links are drawn
const FAINTEST = 0.01; // weight that gets a line
const STRONGEST = 4; // tokens that the footer names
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
const { maps, start, model, texts, segments } = JSON.parse(byId("data").textContent);

// What the reader chose. It outlasts a kind with fewer layers or heads. Null heads are all of them.
const choice = { kind: start.kind, layer: start.layer, heads: start.head === null ? null : [start.head], order: "", skipped: 0 };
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
  const kinds = map.signed ? [Int8Array, Int16Array] : [Uint8Array, Uint16Array];
  map.weights = new kinds[map.bytes - 1](buffer);
  map.top = 256 ** map.bytes / (map.signed ? 2 : 1) - 1;
}

function weight({ shape, weights, top, peak }, layer, head, query, key) {
  const root = weights[((layer * shape[1] + head) * shape[2] + query) * shape[3] + key] / top;
  return root * Math.abs(root) * peak;
}

// How strongly a weight is drawn. Without the first token, it is a share of what that one leaves.
function scaled(map, layer, head, query, key) {
  if (!choice.skipped) return weight(map, layer, head, query, key);
  return key && weight(map, layer, head, query, key) / Math.max(1 - weight(map, layer, head, query, 0), 0.01);
}

// The choice, as far as this kind has it.
function view() {
  const map = maps[choice.kind];
  const heads = range(map.shape[1]).filter((head) => choice.heads?.includes(head) ?? true);
  return { map, heads, layer: Math.min(choice.layer, map.shape[0] - 1) };
}

// The mean over the chosen heads, between a token and each one of the other side.
function means({ side, index }, of = weight) {
  const { map, layer, heads } = view();
  return map[opposite(side)].map((_, other) => {
    const [query, key] = side === "queries" ? [index, other] : [other, index];
    return heads.reduce((sum, head) => sum + of(map, layer, head, query, key), 0) / heads.length;
  });
}

// The places of the weights that reach `least`, the largest first.
function ranked(weights, least) {
  const sizes = weights.map(Math.abs);
  return range(sizes.length).filter((index) => sizes[index] >= least).sort((a, b) => sizes[b] - sizes[a]);
}

function colour(head, lightness) {
  const { shape, signed } = maps[choice.kind];
  const hue = signed ? 255 : 255 + (360 * head) / shape[1]; // there a colour stands for a sign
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
    [0, map.second?.[column]].forEach((index, segment) => {
      const row = map.second && byId(side).children[index];
      row?.setAttribute("data-segment", segments[segment]);
      row?.classList.add(segment ? "second" : "first");
    });
    makeTabStop(byId(side), byId(side).children[attended.pinned?.side === side ? pinned.index : 0]);
  });
  showOrders();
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
  if (choice.order === BY_TOKEN && !same(before[0], attended.pinned)) showOverview();
}

function draw() {
  drawControls();
  byId("resting").replaceChildren();
  drawToken();
}

function drawControls() {
  const { map, layer, heads } = view();
  byId("layer").value = layer;
  [...byId("heads").children].forEach((button, head) => (button.ariaPressed = heads.includes(head)));
  byId("about").textContent = [
    map.dependence.includes(layer) ? "This layer has no weights. It is drawn by how much each output depends on each input." : "",
    map.signed ? "Negative weights are red." : "",
  ].join(" ").trim();
  markChosenCells();
}

// All that pointing changes. The picture of every link is costly, so it is kept, and only hidden.
function drawToken() {
  const token = attended.pinned ?? attended.pointed;
  const weights = token && view().heads.length ? means(token) : [];
  const shares = choice.skipped && weights.length ? means(token, scaled) : weights;
  for (const side of SIDES) drawRows(side, token, token?.side === side ? [] : weights, shares);
  drawFooter(token, weights);
  if (!token && !byId("resting").firstChild) byId("resting").innerHTML = lines(allLinks());
  byId("resting").style.opacity = token ? 0 : 1;
  byId("active").innerHTML = token ? lines(linksOf(token)) : "";
}

function drawRows(side, token, weights, shares) {
  [...byId(side).children].forEach((row, index) => {
    const [active, text] = [same(token, { side, index }), weights[index]?.toFixed(3) ?? ""];
    const selected = String(active && attended.pinned !== null);
    row.classList.toggle("active", active);
    if (row.ariaSelected !== selected) row.ariaSelected = selected;
    row.dataset.weight = weights[index] ?? 0;
    const share = `${text ? Math.min(100, 100 * Math.abs(shares[index])).toFixed(1) : 0}%`;
    if (row.lastChild.textContent === text && row.style.getPropertyValue("--share") === share) return;
    row.lastChild.textContent = text;
    row.lastChild.classList.toggle("slight", Math.abs(text) < 0.02);
    row.classList.toggle("negative", text < 0);
    row.style.setProperty("--share", share);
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
    heads.length && !weights.some((weight) => Math.abs(weight) >= 0.005) ? "no token to speak of. " : "",
    ...ranked(weights, 0.005).slice(0, STRONGEST).flatMap((index) => [link(side, index, " ", element("small", {}, weights[index].toFixed(2))), " "]),
    element("small", {}, heads.length > 1 ? `mean of ${heads.length} heads` : ""),
  );
}

// One for each head.
function linksOf(token) {
  const { map, layer, heads } = view();
  return map[opposite(token.side)].flatMap((_, other) => {
    const [query, key] = token.side === "queries" ? [token.index, other] : [other, token.index];
    return heads.map((head) => ({ head, query, key, strength: scaled(map, layer, head, query, key) }));
  });
}

// Each query's strongest, by the mean of the heads and in the colour of the one that adds most.
function allLinks() {
  const { map, layer, heads } = view();
  const each = Math.max(2, Math.floor(MOST_LINES / map.queries.length));
  return map.queries.flatMap((_, query) => {
    const weights = means({ side: "queries", index: query }, scaled);
    return ranked(weights, FAINTEST).slice(0, each).map((key) => {
      const of = (head) => Math.abs(weight(map, layer, head, query, key));
      return { head: heads.reduce((a, b) => (of(b) > of(a) ? b : a)), query, key, strength: weights[key] };
    });
  });
}

// As SVG, which holds numbers alone, and none of the user's text.
function lines(links) {
  const line = ({ head, query, key, strength }) =>
    `<line x2="100%" y1="${middles.queries[query]}" y2="${middles.keys[key]}" style="stroke:${strength < 0 ? "var(--negative)" : colour(head)}"
      stroke-opacity="${(Math.abs(strength) ** 0.7).toFixed(3)}"/>`;
  const size = (link) => Math.abs(link.strength);
  return links.filter((link) => size(link) >= FAINTEST).sort((a, b) => size(a) - size(b)).map(line).join("");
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
  const columns = getComputedStyle(byId("overview")).gridTemplateColumns.split(" ").length;
  const cells = [...byId("overview").querySelectorAll("button")];
  moveFocus(event, cells, { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns });
};
byId("glance").ontoggle = showOverview;
byId("order").onchange = (event) => {
  choice.order = event.target.value;
  showOverview();
};
byId("without-first").checked = false; // Firefox would keep it through a reload
byId("without-first").onchange = (event) => {
  choose({ skipped: Number(event.target.checked) });
  showOverview();
};
// Beside the tokens it starts open. Above them it would push them off the screen.
const wide = matchMedia("(min-width: 860px)");
(wide.onchange = () => (byId("glance").open = wide.matches))();
showKind(start.kind);
const sizes = new ResizeObserver(fit);
["controls", "queries", "keys", "footer"].forEach((id) => sizes.observe(byId(id)));
addEventListener("resize", fit);
