// Draws a box for each kernel, open or closed, and the stored values that pass between them.

const CHARACTER_WIDTH = 6.7;
const LINE_HEIGHT = 15;
const PADDING = 10;
const MARGIN = 40;
const MAX_LABEL = 44;
// A link over more rows than this is drawn only while one of its ends is selected.
const MAX_LINK_ROWS = 10;
// These would triple the size of the picture and say little. The list beside it has them.
const UNDRAWN = new Set(["reshape", "broadcast", "full"]);

const shortened = (text) => (text.length > MAX_LABEL ? `${text.slice(0, MAX_LABEL - 1)}…` : text);
const textWidth = (lines) => Math.max(...lines.map((line) => shortened(line).length)) * CHARACTER_WIDTH;

const boxes = kernels.map((kernel) => ({ kernel, isOpen: false, element: null }));
const links = [...stored.values()].flatMap((value) =>
  value.readers.map((reader) => ({ from: boxes[value.writer], to: boxes[reader], key: value.node, value })),
);
assignRows(boxes, links);
for (const link of links) link.isFar = link.to.row - link.from.row > MAX_LINK_ROWS;

let size = { width: 0, height: 0 };
let scale = 1;

function titleLines(kernel) {
  return [`${kernel.number}: ${kernel.title}`, sourceText(kernel.source)];
}

function textAt(x, y, text, attributes) {
  return svg("text", { x, y, ...attributes }, shortened(text));
}

// What the picture shows in place of a node: itself, what an undrawn view looks at, or nothing for a constant.
function drawnAs(node) {
  while (node !== undefined && UNDRAWN.has(nodes[node].primitive) && !stored.has(node)) node = nodes[node].operands[0];
  return node;
}

function nodeItem(node, role, lines) {
  return { node, role, lines, width: textWidth(lines) + 14, height: lines.length * LINE_HEIGHT + 6 };
}

function readItem(node) {
  const { name, label, type, primitive } = nodes[node];
  if (stored.has(node)) return nodeItem(node, "read", [`${name} of kernel ${stored.get(node).writer}`]);
  return nodeItem(node, "read", [primitive === "input" ? label.slice("input ".length) : label, type]);
}

function constantText(node) {
  if (nodes[node].primitive !== "full") return null;
  const value = nodes[node].label.slice("full ".length);
  return value.includes(".") ? String(Number(Number(value).toPrecision(4))) : value;
}

function computedItem(node) {
  const { name, label, type, operands, isOutput } = nodes[node];
  const constants = operands.map(constantText);
  const showsConstants = operands.length <= 3 && constants.some(Boolean);
  const text = showsConstants ? `${label}(${constants.map((each) => each ?? "·").join(", ")})` : label;
  if (!stored.has(node)) return nodeItem(node, "", [text]);
  return nodeItem(node, "stored", [`${name} = ${text}`, isOutput ? `output: ${type}` : type]);
}

function nodeElement(item) {
  const { text, source } = nodes[item.node];
  return svg(
    "g",
    { class: `node ${item.role}`, "data-node": item.node, transform: `translate(${item.x},${item.y})` },
    svg("title", {}, `${text}\n${sourceText(source)}`),
    svg("rect", { x: -item.width / 2, width: item.width, height: item.height, rx: item.role === "read" ? 10 : 3 }),
    item.lines.map((line, number) =>
      textAt(0, (number + 1) * LINE_HEIGHT - 1, line, { "text-anchor": "middle", class: number ? "faint" : "" }),
    ),
  );
}

function openContent(kernel) {
  const items = new Map(kernel.reads.map((node) => [node, readItem(node)]));
  const edges = [];
  for (const node of kernel.nodes.filter((each) => drawnAs(each) === each)) {
    items.set(node, computedItem(node));
    for (const key of new Set(nodes[node].operands.map(drawnAs))) {
      if (items.has(key)) edges.push({ from: items.get(key), to: items.get(node), key });
    }
  }
  const list = [...items.values()];
  assignRows(list, edges);
  const extent = place(list, edges, 12, 16);
  return { ...extent, parts: [...edges.map((edge) => svg("path", { d: pathOf(edge) })), ...list.map(nodeElement)] };
}

function closedContent(kernel) {
  const types = new Set(kernel.writes.map((write) => nodes[write.node].type));
  const lines = [kernel.holds, [...types].join(", ")];
  const parts = lines.map((line, number) => textAt(0, number * LINE_HEIGHT + 8, line, { class: number ? "faint" : "" }));
  return { width: textWidth(lines), height: 2 * LINE_HEIGHT - 4, parts };
}

function build(box) {
  const { kernel, isOpen } = box;
  const content = isOpen ? openContent(kernel) : closedContent(kernel);
  const [title, source] = titleLines(kernel);
  const top = LINE_HEIGHT + PADDING + (isOpen ? 8 : 3);
  box.width = Math.max(content.width, textWidth([title]) + textWidth([source]) + 20) + 2 * PADDING;
  box.height = top + content.height + PADDING;
  box.builtOpen = isOpen;
  box.element = svg(
    "g",
    { class: "kernel", "data-kind": kernel.kind, "data-kernel": kernel.number },
    svg("rect", { width: box.width, height: box.height, rx: 7 }),
    textAt(PADDING, PADDING + 9, title, { class: "title" }),
    textAt(box.width - PADDING, PADDING + 9, source, { class: "faint", "text-anchor": "end" }),
    svg("g", { transform: `translate(${isOpen ? (box.width - content.width) / 2 : PADDING},${top})` }, content.parts),
  );
}

// Spaces the ends of links along one side of each box, in the order of where they come from or go.
function spaceEnds(near, end, port, neighbour) {
  for (const [box, own] of Map.groupBy(near, (link) => link[end])) {
    own.sort((first, second) => neighbour(first).x - neighbour(second).x);
    const keys = [...new Set(own.map((link) => link.key))];
    const step = Math.min(24, box.width / (keys.length + 1));
    for (const link of own) link[port] = box.x + (keys.indexOf(link.key) - (keys.length - 1) / 2) * step;
  }
}

function farPath({ from, to }) {
  const [start, end] = [from, to].map((box) => [box.x + box.width / 2, box.y + LINE_HEIGHT]);
  const side = Math.max(start[0], end[0]) + MARGIN;
  return `M${start}C${side},${start[1]} ${side},${end[1]} ${end}`;
}

function linkElements(link) {
  const d = link.isFar ? farPath(link) : `${pathOf(link, link.startX, link.endX)}m-4,-6l4,6l4,-6`;
  link.element = svg("path", { d, class: link.isFar ? "link far" : "link" });
  const tip = svg("title", {}, `${nodes[link.key].name} goes through memory: ${link.value.reason}`);
  const grip = svg("path", { d, class: "grip", "data-kernel": link.to.kernel.number, "data-node": link.key }, tip);
  return link.isFar ? [link.element] : [link.element, grip];
}

function draw() {
  for (const box of boxes) if (box.builtOpen !== box.isOpen) build(box);
  const near = links.filter((link) => !link.isFar);
  size = place(boxes, near, 26, 34);
  spaceEnds(near, "from", "startX", (link) => link.via[0] ?? link.to);
  spaceEnds(near, "to", "endX", (link) => link.via.at(-1) ?? link.from);
  for (const box of boxes) box.element.setAttribute("transform", `translate(${box.x - box.width / 2},${box.y})`);
  byId("graph").replaceChildren(svg("g", {}, links.flatMap(linkElements), boxes.map((box) => box.element)));
  zoomTo(scale);
}

// Keeps the middle of the view where it is.
function zoomTo(wanted) {
  const canvas = byId("canvas");
  const [width, height] = [size.width + 2 * MARGIN, size.height + 2 * MARGIN];
  const factor = Math.min(2.5, Math.max(0.05, wanted)) / scale;
  const left = (canvas.scrollLeft + canvas.clientWidth / 2) * factor - canvas.clientWidth / 2;
  const top = (canvas.scrollTop + canvas.clientHeight / 2) * factor - canvas.clientHeight / 2;
  scale *= factor;
  const viewBox = [-MARGIN, -MARGIN, width, height].join(" ");
  fill(byId("graph"), { viewBox, width: width * scale, height: height * scale }, []);
  canvas.scrollTo(left, top);
}

function fitWidth(smallest = 0) {
  zoomTo(Math.max(smallest, Math.min(1, (byId("canvas").clientWidth - 1) / (size.width + 2 * MARGIN))));
}

// Brings a box to the middle of the view, or its top if it is too tall.
function reveal(box) {
  const canvas = byId("canvas");
  const spare = Math.max(MARGIN, (canvas.clientHeight - box.height * scale) / 2);
  canvas.scrollTo((box.x + MARGIN) * scale - canvas.clientWidth / 2, (box.y + MARGIN) * scale - spare);
}
