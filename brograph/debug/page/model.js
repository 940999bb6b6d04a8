// The graph as html.py describes it, and what follows from that.

const { nodes, kernels, files, code } = JSON.parse(document.getElementById("data").textContent);

// For each stored node: the kernel that writes it, why, where, and the kernels that read it.
const stored = new Map();
kernels.forEach((kernel, number) => {
  kernel.number = number;
  for (const write of kernel.writes) stored.set(write.node, { ...write, writer: number, readers: [] });
});
for (const kernel of kernels) {
  for (const node of kernel.reads) stored.get(node)?.readers.push(kernel.number);
}

// A source line as a key: the file's number and the line's.
const lineKey = (source) => (source ? source.join(":") : null);
// A label stands in the place of a file, with the one line 0.
const isLabel = (file) => files[file].lines[0][0] === 0;
const fileName = (file) => (isLabel(file) ? files[file].path : files[file].path.split(/[\\/]/).pop());
const sourceText = (source) => (source ? fileName(source[0]) + (isLabel(source[0]) ? "" : `:${source[1]}`) : "");

for (const kernel of kernels) {
  const own = kernel.nodes.map((node) => nodes[node]);
  kernel.lines = new Set(own.map((node) => lineKey(node.source)).filter(Boolean));
  kernel.names = new Set([...kernel.nodes, ...kernel.reads].map((node) => nodes[node].name.toLowerCase()));
  const words = own.flatMap((node) => [node.label, node.type, sourceText(node.source)]);
  kernel.searchText = [kernel.title, ...words, ...kernel.reads.map((node) => nodes[node].label)].join("\n").toLowerCase();
}

// Text enters the page only through here, as text nodes and attribute values, so no name is ever read as markup.
function fill(target, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") target.onclick = value;
    else target.setAttribute(name, value);
  }
  for (const child of children.flat()) target.append(child);
  return target;
}

const byId = (id) => document.getElementById(id);
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("graph").namespaceURI, tag), attributes, children);
