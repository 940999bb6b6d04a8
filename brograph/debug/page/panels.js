// The source, the list of kernels and the details, and what is selected in all of them and in the picture.

// A larger graph starts with its boxes closed, and opens the selected one.
const MAX_OPEN_NODES = 150;

const view = { kernel: 0, node: null, line: null, tab: "fusion", allOpen: nodes.length <= MAX_OPEN_NODES };
const lineButtons = new Map();

function sourceElements() {
  const used = new Set(kernels.flatMap((kernel) => [...kernel.lines]));
  if (!files.length) return [html("h3", {}, "This graph has no source lines.")];
  return files.flatMap(({ path, lines }, file) => [
    ...(isLabel(file) ? [] : [html("h3", { title: path }, fileName(file))]),
    ...lines.map(([number, text], position) => {
      const key = lineKey([file, number]);
      const attributes = { class: position && lines[position - 1][0] < number - 1 ? "line after-gap" : "line" };
      const parts = [html("span", { class: "number" }, String(number || "")), html("span", { class: "text" }, text)];
      if (!used.has(key)) return html("div", attributes, parts);
      lineButtons.set(key, html("button", { ...attributes, "data-line": number, onclick: () => chooseLine(key) }, parts));
      return lineButtons.get(key);
    }),
  ]);
}

const entries = kernels.map((kernel) =>
  html(
    "button",
    { class: "entry", "data-kind": kernel.kind, onclick: () => select(kernel.number) },
    html("span", { class: "number" }, String(kernel.number)),
    kernel.kind,
    html("span", { class: "holds" }, kernel.holds),
    html("span", { class: "muted" }, sourceText(kernel.source)),
  ),
);

function matches(kernel) {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const has = (word) => (word.startsWith("%") ? kernel.names.has(word) : kernel.searchText.includes(word));
  return (!view.line || kernel.lines.has(view.line)) && words.every(has);
}

function selectFirstMatch() {
  select((kernels.find(matches) ?? kernels[view.kernel]).number);
}

// Choosing the chosen line again shows all kernels.
function chooseLine(key) {
  view.line = view.line === key ? null : key;
  byId("search").value = "";
  select(view.line ? kernels.find(matches).number : view.kernel);
}

// A box that was clicked stays under the pointer. Any other is brought into view.
function select(number, node = null, wasClicked = false) {
  Object.assign(view, { kernel: number, node });
  const box = boxes[number];
  const before = box.element?.getBoundingClientRect();
  for (const each of boxes) each.isOpen = view.allOpen || each === box;
  if (boxes.some((each) => each.isOpen !== each.builtOpen)) draw();
  if (wasClicked) {
    const after = box.element.getBoundingClientRect();
    byId("canvas").scrollBy((after.left + after.right - before.left - before.right) / 2, after.top - before.top);
  } else {
    reveal(box);
  }
  mark();
  showDetails();
  entries[number].scrollIntoView({ block: "nearest" });
  const line = lineKey(node === null ? kernels[number].source : nodes[node].source);
  lineButtons.get(view.line ?? line)?.scrollIntoView({ block: "nearest" });
}

const isMarked = (node) => node === view.node || (view.line !== null && lineKey(nodes[node].source) === view.line);

function mark() {
  const selected = boxes[view.kernel];
  let shown = 0;
  for (const box of boxes) {
    const [entry, isMatch] = [entries[box.kernel.number], matches(box.kernel)];
    shown += isMatch;
    entry.hidden = !isMatch;
    box.element.classList.toggle("filtered-out", !isMatch && box !== selected);
    for (const element of [entry, box.element]) element.classList.toggle("selected", box === selected);
  }
  for (const link of links) link.element.classList.toggle("near", link.from === selected || link.to === selected);
  for (const element of document.querySelectorAll(".node")) {
    element.classList.toggle("marked", isMarked(Number(element.dataset.node)));
  }
  for (const [key, button] of lineButtons) {
    button.classList.toggle("marked", selected.kernel.lines.has(key));
    button.classList.toggle("chosen", key === view.line);
  }
  const ofLine = view.line ? ` from ${sourceText(view.line.split(":"))} (Esc shows all)` : "";
  byId("shown").textContent = `${shown} of ${kernels.length}${ofLine}`;
}

// A stored value, the kernels on its other side, and why it was not fused away.
function boundaryElement(node, relation, neighbours) {
  const { reason, place } = stored.get(node);
  const button = (number) =>
    html("button", { "data-kind": kernels[number].kind, onclick: () => select(number, node) }, `kernel ${number}`);
  return html(
    "div",
    { class: node === view.node ? "boundary marked" : "boundary" },
    html("code", {}, `${nodes[node].name}: ${nodes[node].type}`),
    html("div", {}, `Stored in ${place}`, neighbours.length ? `, ${relation}` : "", neighbours.map(button)),
    html("div", { class: "reason" }, neighbours.length ? `Not fused: ${reason}.` : `Because ${reason}.`),
  );
}

function fusionElements(kernel) {
  const statement = (node) =>
    html(
      "code",
      { class: isMarked(node) ? "statement marked" : "statement", title: sourceText(nodes[node].source) },
      nodes[node].text,
    );
  const section = (title, parts) => (parts.length ? [html("h3", {}, title), ...parts] : []);
  const computed = kernel.reads.filter((node) => stored.has(node));
  return [
    section("Reads from other kernels", computed.map((node) => boundaryElement(node, "by", [stored.get(node).writer]))),
    section("Writes", kernel.writes.map(({ node }) => boundaryElement(node, "for", stored.get(node).readers))),
    section("Inputs and weights", kernel.reads.filter((node) => !stored.has(node)).map(statement)),
    section("Computes", kernel.nodes.map(statement)),
  ].flat();
}

function showDetails() {
  const kernel = kernels[view.kernel];
  byId("heading").replaceChildren(
    `${kernel.number}: ${kernel.title} `,
    html("span", { class: "muted" }, sourceText(kernel.source)),
  );
  for (const tab of byId("tabs").children) tab.classList.toggle("selected", tab.dataset.tab === view.tab);
  let parts = [html("p", {}, "This step calls a Python function, so it has no generated code.")];
  if (view.tab === "fusion") parts = fusionElements(kernel);
  else if (kernel.symbols.length) parts = kernel.symbols.map((symbol) => html("pre", {}, code[symbol][view.tab]));
  byId("details").replaceChildren(html("div", {}, parts));
  byId("details").scrollTo(0, 0);
  byId("details").querySelector(".marked")?.scrollIntoView({ block: "nearest" });
}

function listenToCanvas() {
  const canvas = byId("canvas");
  let dragged = 0;
  canvas.onpointerdown = () => (dragged = 0);
  canvas.onpointermove = (event) => {
    if (event.buttons !== 1 || event.pointerType !== "mouse") return;
    dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
    canvas.scrollBy(-event.movementX, -event.movementY);
  };
  canvas.onclick = ({ target }) => {
    const [box, node] = [target.closest("[data-kernel]"), target.closest("[data-node]")];
    if (box && dragged < 5) select(Number(box.dataset.kernel), node && Number(node.dataset.node), true);
  };
  canvas.onwheel = (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    zoomTo(scale * Math.exp(-event.deltaY / 300));
  };
}

function listenToControls() {
  const setOpen = (allOpen) => {
    view.allOpen = allOpen;
    select(view.kernel, view.node);
  };
  byId("expand").onclick = () => setOpen(true);
  byId("collapse").onclick = () => setOpen(false);
  byId("zoom-in").onclick = () => zoomTo(scale * 1.25);
  byId("zoom-out").onclick = () => zoomTo(scale / 1.25);
  byId("fit").onclick = () => fitWidth();
  byId("search").oninput = () => {
    view.line = null;
    selectFirstMatch();
  };
  for (const tab of byId("tabs").children) {
    tab.onclick = () => {
      view.tab = tab.dataset.tab;
      showDetails();
    };
  }
  document.onkeydown = ({ key }) => {
    if (key === "Escape") chooseLine(null);
  };
}

fill(byId("source"), {}, sourceElements());
fill(byId("kernels"), {}, entries);
if (kernels.length) {
  listenToCanvas();
  listenToControls();
  select(0);
  fitWidth(0.75);
  reveal(boxes[0]);
} else {
  byId("heading").textContent = "This graph needs no kernel.";
}
