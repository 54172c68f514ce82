"use strict";

// The user's text reaches the page only as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const view = JSON.parse(byId("view").textContent);
const { tokens, columns, layers, parts, dense } = view;
const [slider, map, text, tip] = ["slider", "map", "text", "tip"].map(byId);
const routedPrompt = parts.length ? parts[0].end : 0; // so many tokens follow the prompt's routers
const cursor = { token: 0, column: 0 };
let stop;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function bar(level) {
  const element = make("i", "bar");
  element.style.setProperty("--level", level);
  return element;
}

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
const ofDense = (share) => [percent(share, 1), make("span", "quiet", " of dense")];
const score = (value) => (value === null ? "not finite" : value.toFixed(3));

function amounts(part, whole, unit) {
  const power = Math.min(4, Math.floor(Math.log10(whole) / 3));
  const scaled = (value) => (value / 1000 ** power).toFixed(2);
  return `${scaled(part)} of ${scaled(whole)} ${["", "k", "M", "G", "T"][power]}${unit}`;
}

// The parts that no setting changes.

const pieces = view.pieces.map((piece) => ({ element: make("span", "shaded", piece), tokens: [] }));
tokens.forEach((token, index) => pieces[token.piece].tokens.push(index));
text.append(...pieces.map((piece) => piece.element));

const panels = [...new Set(columns.map((column) => column.kind))];
const rows = tokens.map((token) => {
  const cells = columns.map(() => make("i"));
  const groups = panels.map((_, panel) => make("div", "panel", ...cells.slice(panel * layers, (panel + 1) * layers)));
  const depth = make("span");
  return { cells, depth, element: make("div", "row", make("span", "", make("bdi", "", token.label)), ...groups, depth) };
});

function axis(kind) {
  const every = layers > 12 ? 5 : 1;
  const numbers = Array.from({ length: layers }, (_, layer) => make("span", "", layer % every ? "" : layer));
  return make("div", "", make("b", "", kind), " by layer", make("div", "panel", ...numbers));
}

map.style.setProperty("--panels", panels.length);
map.style.setProperty("--columns", columns.length);
map.append(make("div", "row axis", make("span", "", "Token"), ...panels.map(axis), make("span", "", "Depth")));
map.append(...rows.map((row) => row.element));

parts.forEach(({ name, start, end }, index) => {
  if (start === end) return;
  const tag = make("b", `part-tag part-${index}`);
  tag.dataset.name = name; // drawn by the style sheet, so that copying the text leaves it out
  pieces[tokens[start].piece].element.before(tag);
  rows[start].element.before(make("div", `part-name part-${index}`, name));
  for (const row of rows.slice(start, end)) row.element.classList.add(`part-${index}`);
});

// The parts that follow the slider.

const threshold = (token, column) => (token < routedPrompt ? stop.prompt_thresholds : stop.thresholds)[column];

function state(token, column) {
  if (threshold(token, column) === null) return "always";
  return stop.ran[column][token] === "1" ? "ran" : "skipped";
}

function drawCounts() {
  byId("setting").textContent = stop.label;
  slider.setAttribute("aria-valuetext", stop.label);
  for (const [id, key, unit] of [["flops", "flops", "FLOPs"], ["cache", "cache_bytes", "B"]]) {
    byId(id).replaceChildren(...ofDense(stop[key] / dense[key]));
    byId(`${id}-detail`).textContent = amounts(stop[key], dense[key], unit);
  }
  document.querySelectorAll(".part-share").forEach((figure, index) => {
    const share = stop.part_shares[index];
    figure.replaceChildren(...(share === null ? ["\u2013"] : ofDense(share)));
  });
  byId("agreement").textContent = percent(stop.agreement);
  byId("kl").textContent = `as with routing off; KL ${score(stop.kl)}`;
  byId("depth").textContent = mean(stop.depths).toFixed(1);
}

function shade(element, depth) {
  const [lowest, highest] = stop.scale;
  element.style.setProperty("--level", Math.min(1, (depth - lowest) / (highest - lowest)));
  return element;
}

function drawText() {
  byId("lowest").textContent = stop.scale[0];
  byId("highest").textContent = `${stop.scale[1]} layers`;
  for (const piece of pieces) shade(piece.element, mean(piece.tokens.map((token) => stop.depths[token])));
}

function kindRow(kind) {
  const depth = kind.count ? [kind.depth.toFixed(1), bar(kind.depth / layers)] : ["\u2013"];
  const examples = kind.examples.map(([word, wordDepth]) =>
    make("span", "example", shade(make("bdi", "shaded", word), wordDepth), make("span", "quiet", wordDepth.toFixed(1))),
  );
  const cells = [[kind.count], depth, [kind.count ? percent(kind.share) : "\u2013"], examples];
  return make("tr", "", make("th", "", kind.name), ...cells.map((content) => make("td", "", ...content)));
}

function drawMap() {
  rows.forEach((row, token) => {
    row.cells.forEach((cell, column) => {
      const className = `cell ${state(token, column)}`;
      if (cell.className !== className) cell.className = className;
    });
    row.depth.replaceChildren(stop.depths[token].toFixed(1), bar(stop.depths[token] / layers));
  });
}

function draw() {
  stop = view.stops[slider.value];
  clear();
  drawCounts();
  drawText();
  drawMap();
  byId("verdict").textContent = stop.verdict;
  byId("kinds").replaceChildren(...stop.kinds.map(kindRow));
}

// Pointing at a token or a cell, with the mouse or the keys.

let marked = [];
let steering = false; // the keys moved the cursor last, so the tip stays with it when the map scrolls

function clear() {
  for (const element of marked) element.classList.remove("current");
  marked = [];
  tip.replaceChildren();
}

function show(anchor, token, lines) {
  clear();
  marked = [anchor, rows[token].element, pieces[tokens[token].piece].element];
  for (const element of marked) element.classList.add("current");
  tip.append(...lines);
  place();
}

function place() {
  const box = marked[0].getBoundingClientRect();
  tip.style.left = "0"; // measured with room to spare
  const { offsetWidth: width, offsetHeight: height } = tip;
  tip.style.left = `${Math.max(4, Math.min(box.left, document.documentElement.clientWidth - width - 4))}px`;
  tip.style.top = `${box.bottom + height + 12 < innerHeight ? box.bottom + 8 : box.top - height - 8}px`;
}

function tokenLine(token) {
  const cost = ` \u00b7 depth ${stop.depths[token].toFixed(1)} \u00b7 ${percent(stop.shares[token])} of dense FLOPs`;
  return make("p", "", make("bdi", "", tokens[token].label), cost);
}

function showCell(token, column) {
  const { kind, layer, routed } = columns[column];
  const result = state(token, column);
  const lines = [`${kind}, layer ${layer}: ${result === "always" ? "always runs" : result}`];
  if (result === "always") {
    const off = token >= routedPrompt && parts.length ? "for the prompt's tail and the answer" : "at this setting";
    lines.push(routed ? `Its router is off ${off}.` : "It has no router.");
  } else if (token < routedPrompt && stop.closed[column]) {
    lines.push("It is closed to the routed prompt, but for the first token.");
  } else {
    lines.push(`${view.scorer} score ${score(stop.scores[column][token])}, threshold ${score(threshold(token, column))}`);
    if (token === 0) lines.push("The first token runs whatever its score.");
  }
  show(rows[token].cells[column], token, [tokenLine(token), ...lines.map((line) => make("p", "", line))]);
}

function steer(token, column) {
  cursor.token = Math.max(0, Math.min(tokens.length - 1, token));
  cursor.column = Math.max(0, Math.min(columns.length - 1, column));
  steering = true;
  rows[cursor.token].cells[cursor.column].scrollIntoView({ block: "nearest", inline: "nearest" });
  showCell(cursor.token, cursor.column);
}

function cellAt(target) {
  const token = rows.findIndex((row) => row.element === target.closest(".row"));
  return [token, token < 0 ? -1 : rows[token].cells.indexOf(target)];
}

const pieceAt = (target) => pieces.find((piece) => piece.element === target);

map.addEventListener("pointermove", ({ target }) => {
  const [token, column] = cellAt(target);
  steering = false;
  if (column >= 0) showCell(token, column);
  else if (token >= 0) show(rows[token].element.firstChild, token, [tokenLine(token)]);
  else clear();
});
map.addEventListener("click", ({ target }) => {
  const [token, column] = cellAt(target);
  if (column >= 0) steer(token, column);
});
map.addEventListener("focus", () => map.matches(":focus-visible") && steer(cursor.token, cursor.column));
map.addEventListener("keydown", (event) => {
  const move = {
    ArrowUp: [-1, 0],
    ArrowDown: [1, 0],
    ArrowLeft: [0, -1],
    ArrowRight: [0, 1],
    PageUp: [-20, 0],
    PageDown: [20, 0],
    Home: [-Infinity, 0],
    End: [Infinity, 0],
  }[event.key];
  if (event.key === "Escape") clear();
  if (!move || event.altKey || event.metaKey) return;
  event.preventDefault();
  steer(cursor.token + move[0], cursor.column + move[1]);
});
map.addEventListener("blur", clear);

text.addEventListener("pointermove", ({ target }) => {
  const piece = pieceAt(target);
  steering = false;
  if (!piece) return clear();
  const [first] = piece.tokens;
  show(target, first, [...piece.tokens.slice(0, 8).map(tokenLine), make("p", "", `Kind: ${tokens[first].kind}`)]);
});
text.addEventListener("click", ({ target }) => {
  const piece = pieceAt(target);
  if (!piece || !getSelection().isCollapsed) return;
  map.focus({ preventScroll: true });
  steer(piece.tokens[0], cursor.column);
});

for (const area of [map, text]) area.addEventListener("pointerleave", () => steering || clear());
document.addEventListener("scroll", () => marked.length && place(), true);
slider.addEventListener("input", draw);
draw();
