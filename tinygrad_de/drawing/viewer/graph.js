// The graph as a tree of boxes and nodes, and the part of it that is visible while some boxes are closed.

const data = JSON.parse(document.getElementById("data").textContent);
const MOST_ARROWS = 4;
const byId = (id) => document.getElementById(id);
const root = { kind: "root", children: [], members: [], open: true, path: [] };
const { boxes, nodes } = data;

function adopt(item, parent, key) {
  Object.assign(item, { parent, key, path: [...parent.path, item] });
  parent.children.push(item);
}
boxes.forEach((box, number) => {
  Object.assign(box, { children: [], members: [], open: box.starts === "open" });
  adopt(box, boxes[box.parent] ?? root, `box-${number}`);
});
nodes.forEach((node, number) => {
  node.number = number;
  node.members = [node];
  node.edges = (node.edges ?? []).map(([source, slot, lag, note]) => ({ source: nodes[source], slot, lag, note }));
  node.isLeaf = node.kind !== "operation";
  adopt(node, boxes[node.box] ?? root, `node-${number}`);
  for (const box of [root, ...node.path.slice(0, -1)]) box.members.push(node);
});
for (const box of [root, ...boxes]) {
  const steps = box.members.filter((node) => !node.isLeaf);
  box.last = steps.at(data.backward ? 0 : -1) ?? box.members.at(-1); // What its forward pass ends with.
}
const lastOf = (item) => item.last ?? item;
for (const box of [root, ...boxes]) box.children.sort((a, b) => lastOf(a).number - lastOf(b).number);

/** The outermost closed box around an item, or else the item. */
const visible = (item) => item.path.find((outer) => !outer.open) ?? item;
const visibleItems = (box = root) => box.children.flatMap((item) => [item, ...(item.open ? visibleItems(item) : [])]);
const fullName = (item) =>
  [item.name ?? item.symbol, item.title].filter(Boolean).join(": ") || item.value || item.brief;

/** A parameter is drawn in each call of its layer, and counts once. */
const distinct = (some) => [...new Map(some.map((node) => [node.id, node])).values()];
const total = (some, field) => some.reduce((sum, node) => sum + (node[field] ?? 0), 0);

/** An item's "seconds", "bytes" or "gradient". A box has the sum of the first two, and its result's or largest gradient. */
function measure(item, what) {
  const known = item.members.filter((node) => node[what] !== undefined);
  if (!known.length) return undefined;
  if (what === "gradient") {
    return lastOf(item).gradient?.[0] ?? known.reduce((most, node) => Math.max(most, node.gradient[0]), 0);
  }
  return total(distinct(known), what);
}

function ancestors(item) {
  const found = new Set(item.members);
  for (const node of found) for (const edge of node.edges) found.add(edge.source);
  return found;
}

/** The edges between visible items. Those that join the same two are one link. */
function visibleLinks() {
  const links = new Map();
  for (const node of nodes) {
    const to = visible(node);
    for (const edge of node.edges) {
      const from = visible(edge.source);
      if (from === to && to !== node) continue;
      // A closed backward pass reads nearly everything. Only its latest source gets a link.
      const operand = to === node && node.edges.length < 4 ? node.edges.indexOf(edge) : "";
      const key = to.kind === "update" ? to.key : `${from.key} ${to.key} ${edge.lag} ${operand}`;
      const earlier = links.get(key);
      if (!earlier || lastOf(earlier.from).number < lastOf(from).number) links.set(key, { from, to, edge });
    }
  }
  return [...links.values()];
}

/**
 * Cut the links into wires, which each join two things in one open box. A link enters and leaves the boxes on its way
 * through ports. The links of a bundle share them: those from one source, or into one target that has many.
 * Returns the links that go back to an earlier step of a loop.
 */
function connect() {
  for (const box of [root, ...boxes]) Object.assign(box, { wires: new Map(), entries: new Map(), exits: new Map() });
  const links = visibleLinks();
  const arriving = Map.groupBy(links, (link) => link.to);
  links.forEach((link, number) => {
    if (link.edge.lag) return;
    const { from: source, to: target } = link;
    const isCrowded = arriving.get(target).length > MOST_ARROWS && !data.lesson;
    const bundle = isCrowded ? `to ${target.key}` : `from ${source.key}`;
    const port = (ports, side) => {
      if (!ports.has(bundle)) ports.set(bundle, { key: `${side} ${bundle}`, side, width: 0, height: 0 });
      return ports.get(bundle);
    };
    const join = (box, from, to) => {
      const key = `${from.key} ${to.key} ${bundle} ${to === target && !isCrowded ? number : ""}`;
      if (!box.wires.has(key)) box.wires.set(key, { from, to, bundle, isCrowded, links: [], ends: to === target });
      box.wires.get(key).links.push(link);
    };
    const depth = source.path.findIndex((item, level) => item !== target.path[level]);
    for (const item of source.path.slice(depth + 1)) join(item.parent, item, port(item.parent.exits, "exit"));
    for (const item of target.path.slice(depth + 1)) join(item.parent, port(item.parent.entries, "entry"), item);
    join(source.path[depth].parent, source.path[depth], target.path[depth]);
  });
  return links.filter((link) => link.edge.lag);
}
