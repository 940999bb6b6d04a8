// Lays out an acyclic graph in rows, from the top down. It serves both for the kernels and for the nodes inside one.
//
// An item has a `width` and a `height`. An edge has the items `from` and `to`, and a `key`: edges with one key carry
// one value, and share their way through the rows that they cross. Items are listed after all that lead to them.

const SWEEPS = 6;

// Sets each item's `row`: just above the first item that it feeds, or if it feeds none, just below what it needs.
function assignRows(items, edges) {
  const before = new Map(items.map((item) => [item, []]));
  const after = new Map(items.map((item) => [item, []]));
  for (const { from, to } of edges) {
    before.get(to).push(from);
    after.get(from).push(to);
  }
  for (const item of items) item.row = before.get(item).reduce((row, other) => Math.max(row, other.row + 1), 0);
  for (const item of [...items].reverse()) {
    if (after.get(item).length) {
      item.row = after.get(item).reduce((row, other) => Math.min(row, other.row - 1), Infinity);
    }
  }
}

// Given the rows, sets each item's centre `x` and its top `y`, and each edge's `via`: the lanes that it passes through.
// Returns the size of the whole.
function place(items, edges, gapX, gapY) {
  const rows = [];
  const enter = (item) => {
    Object.assign(item, { above: [], below: [] });
    (rows[item.row] ??= []).push(item);
    return item;
  };
  const connect = (upper, lower) => {
    upper.below.push(lower);
    lower.above.push(upper);
  };
  items.forEach(enter);
  const lanes = new Map();
  for (const edge of edges) {
    if (!lanes.has(edge.key)) lanes.set(edge.key, []);
    const lane = lanes.get(edge.key);
    const crossed = edge.to.row - edge.from.row - 1;
    while (lane.length < crossed) {
      const part = enter({ row: edge.from.row + 1 + lane.length, width: 0, height: 0 });
      connect(lane.at(-1) ?? edge.from, part);
      lane.push(part);
    }
    edge.via = lane.slice(0, crossed);
    connect(edge.via.at(-1) ?? edge.from, edge.to);
  }

  const filled = rows.filter(Boolean);
  for (const row of filled) spread(row, () => 0, gapX);
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    const [side, order] = sweep % 2 ? ["below", [...filled].reverse()] : ["above", filled];
    for (const row of order) spread(row, (item) => meanX(item[side]) ?? item.x, gapX);
  }
  // An item that nothing leads to ends up over what it feeds.
  for (const row of filled) spread(row, (item) => (item.above.length ? item.x : (meanX(item.below) ?? item.x)), gapX);

  const left = filled.reduce((least, [first]) => Math.min(least, first.x - first.width / 2), Infinity);
  let width = 0;
  let y = 0;
  for (const row of filled) {
    const rowHeight = row.reduce((most, item) => Math.max(most, item.height), 0);
    for (const item of row) {
      Object.assign(item, { x: item.x - left, y, rowBottom: y + rowHeight });
      width = Math.max(width, item.x + item.width / 2);
    }
    y += rowHeight + gapY;
  }
  return { width, height: Math.max(0, y - gapY) };
}

function meanX(items) {
  return items.length ? items.reduce((sum, item) => sum + item.x, 0) / items.length : undefined;
}

// Sorts a row by where its items want to be, and puts each as near to that as it can be without an overlap: neighbours
// that would overlap form a block, which sits at the mean of their wishes.
function spread(row, wish, gap) {
  for (const item of row) item.wish = wish(item);
  row.sort((first, second) => first.wish - second.wish);
  const blocks = [];
  let end = 0;
  for (const item of row) {
    item.packedX = end + item.width / 2;
    end += item.width + gap;
    const block = { shift: item.wish - item.packedX, count: 1 };
    while (blocks.length && blocks.at(-1).shift > block.shift) {
      const { shift, count } = blocks.pop();
      block.shift = (shift * count + block.shift * block.count) / (count + block.count);
      block.count += count;
    }
    blocks.push(block);
  }
  let next = 0;
  for (const { shift, count } of blocks) {
    for (const item of row.slice(next, (next += count))) item.x = item.packedX + shift;
  }
}

// An edge's path. It bends only between rows, so it crosses no item.
function pathOf(edge, startX = edge.from.x, endX = edge.to.x) {
  let [x, y] = [startX, edge.from.rowBottom];
  let path = `M${x},${edge.from.y + edge.from.height}V${y}`;
  for (const stop of [...edge.via, { x: endX, y: edge.to.y, rowBottom: edge.to.y }]) {
    const middle = (y + stop.y) / 2;
    path += `C${x},${middle} ${stop.x},${middle} ${stop.x},${stop.y}V${stop.rowBottom}`;
    [x, y] = [stop.x, stop.rowBottom];
  }
  return path;
}
