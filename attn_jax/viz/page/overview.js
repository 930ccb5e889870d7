// Every head as a thumbnail: in its place, or ranked. One module with page.js, whose names it uses.
const THUMBNAIL = 64;
const BY_TOKEN = "the pinned token";
const ORDERS = {
  "": "Layers go down, heads across.",
  induction: "Most first: the weight on what followed the same token before, in random tokens that repeat.",
  previous: "Most first: the weight on the token just before, in random tokens that repeat.",
  duplicate: "Most first: the weight on the same token before, in random tokens that repeat.",
  entropy: "Sharpest first: how widely a head spreads its weight on this text, in nats.",
  distance: "Farthest first: how many tokens away a head looks in this text.",
  [BY_TOKEN]: "Click a token. Heads are grouped by the token that they link it with most.",
};

function showOrders() {
  const names = ["", ...Object.keys(maps[choice.kind].scores), BY_TOKEN];
  byId("order").replaceChildren(...names.map((name) => new Option(name || "layer", name)));
  choice.order = byId("order").value = names.includes(choice.order) ? choice.order : "";
}

function showOverview() {
  if (!byId("glance").open) return;
  const { map } = view();
  const [layers, heads] = map.shape;
  const cell = (layer, head, ...content) => {
    const title = `layer ${layer}, ${head === null ? "all heads" : `head ${head}`}`;
    const onclick = () => choose({ layer, heads: head === null ? null : [head] });
    return element("button", { title, ariaLabel: title, tabIndex: -1, onclick, layer, head }, ...content);
  };
  map.cells ??= [];
  const rows = (map.cells[choice.skipped] ??= range(layers).map((layer) => [
    cell(layer, null, layer),
    ...range(heads).map((head) => cell(layer, head, thumbnail(map, layer, head), element("small"))),
  ]));
  const ranking = rank(map, rows.flatMap((row) => row.slice(1)));
  const overview = byId("overview");
  overview.classList.toggle("ranked", !!ranking);
  overview.style.gridTemplateColumns = ranking ? "repeat(auto-fill, minmax(76px, 1fr))" : `22px repeat(${heads}, minmax(0, 110px))`;
  overview.replaceChildren(...(ranking ?? [...["", ...range(heads)].map((head) => element("span", {}, head)), ...rows.flat()]));
  byId("order-hint").textContent = `${ORDERS[choice.order] ?? "Most first."} Choose a head to see it alone.`;
  makeTabStop(overview, ranking?.[0] ?? rows[view().layer][0]);
  markChosenCells();
}

// The cells in the chosen order, each with its caption; or null, to leave them in their places.
function rank(map, cells) {
  if (!choice.order || (choice.order === BY_TOKEN && !attended.pinned)) return null;
  const found = cells.map((cell) => {
    const { layer, head } = cell;
    return { cell, ...(choice.order === BY_TOKEN ? strongestLink(map, layer, head) : { value: map.scores[choice.order][layer][head] }) };
  });
  const best = new Map();
  for (const { other, value } of found) best.set(other, Math.max(best.get(other) ?? -Infinity, value));
  const sign = choice.order === "entropy" ? -1 : 1;
  found.sort((a, b) => best.get(b.other) - best.get(a.other) || a.other - b.other || sign * (b.value - a.value));
  for (const { cell, value, token } of found) {
    cell.lastChild.textContent = `${cell.layer}.${cell.head}: ${value.toFixed(2)}${token === undefined ? "" : `\n${token}`}`;
  }
  return found.map(({ cell }) => cell);
}

function strongestLink(map, layer, head) {
  const { side, index } = attended.pinned;
  const tokens = map[opposite(side)];
  const weights = tokens.map((_, other) => {
    const [query, key] = side === "queries" ? [index, other] : [other, index];
    return side === "queries" && key < choice.skipped ? 0 : weight(map, layer, head, query, key);
  });
  const [other] = ranked(weights, 0);
  return { other, value: weights[other], token: visible(tokens[other]) };
}

function markChosenCells() {
  const { map, layer, heads } = view();
  for (const cell of byId("overview").querySelectorAll("button")) {
    const chosen = cell.head === null ? heads.length === map.shape[1] : heads.includes(cell.head);
    cell.ariaPressed = cell.layer === layer && chosen;
  }
}

// Each pixel is the largest weight that it covers, so that a thin line survives in a long text.
function thumbnail(map, layer, head) {
  const [, , queries, keys] = map.shape;
  const [width, height] = [Math.min(keys, THUMBNAIL), Math.min(queries, THUMBNAIL)];
  const peaks = new Float32Array(width * height);
  for (let query = 0; query < queries; query++) {
    for (let key = choice.skipped; key < keys; key++) {
      const at = Math.floor((query * height) / queries) * width + Math.floor((key * width) / keys);
      const found = weight(map, layer, head, query, key);
      if (Math.abs(found) > Math.abs(peaks[at])) peaks[at] = found;
    }
  }
  const canvas = element("canvas", { width, height });
  const pen = canvas.getContext("2d", { willReadFrequently: true });
  const image = pen.createImageData(width, height);
  const largest = Math.max(...peaks.map(Math.abs), 1e-9);
  const [positive, negative] = [colour(head, 0.62), "#d32f2f"].map((fillStyle) => {
    Object.assign(pen, { fillStyle }).fillRect(0, 0, 1, 1);
    return pen.getImageData(0, 0, 1, 1).data.slice(0, 3);
  });
  peaks.forEach((peak, at) => image.data.set([...(peak < 0 ? negative : positive), 255 * Math.sqrt(Math.abs(peak) / largest)], 4 * at));
  pen.putImageData(image, 0, 0);
  return canvas;
}

