// The SVG of what is visible. Users' text only ever becomes text nodes.

const LINE = 16,
  TOGGLE = 22,
  LONGEST_LINE = 46;
const scene = byId("scene");
const ruler = document.createElement("canvas").getContext("2d");
let shownItems = [],
  shownWires = [];

function make(tag, attributes = {}, ...children) {
  const element = tag.startsWith("svg:")
    ? document.createElementNS(scene.namespaceURI, tag.slice(4))
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

function textWidth(text, style) {
  const font = style === "heading" ? "bold 13px" : style === "alarm" ? "bold 12px" : "12px";
  ruler.font = `${font} Helvetica, Arial, sans-serif`;
  return ruler.measureText(text).width;
}
const shorten = (text, most = LONGEST_LINE) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** A name without the path of the module around it, unless only a number would be left. */
function localName(item) {
  const outer = item.path.slice(0, -1).findLast((box) => box.kind === "module" && box.name);
  const name = item.name || item.symbol || "";
  if (!outer || !name.startsWith(`${outer.name}.`)) return name;
  const rest = name.replaceAll(`${outer.name}.`, "");
  return /^[\d…]+$/.test(rest) ? `${outer.name.split(".").at(-1)}.${rest}` : rest;
}

function headingOf(item) {
  const isResult = item.kind === "operation";
  return shorten([localName(item), item.title].filter(Boolean).join(isResult ? " = " : ": ") || item.kind);
}
const headerWidth = (box) => textWidth(headingOf(box), "heading") + TOGGLE + 16;

const titlesIn = (box) =>
  box.children
    .filter((item) => !item.isLeaf)
    .flatMap((item) => (item.kind === "steps" || item.kind === "part" ? titlesIn(item) : [item.title]));

/** The lines of a node or a closed box, each with its style. */
function linesOf(item) {
  if (item.kind === "number") return [[item.brief, ""]];
  const last = lastOf(item),
    isGroup = item.kind === "steps" || item.kind === "part";
  const lines = isGroup
    ? [
        [item.title, "heading"],
        [localName(item), ""],
      ]
    : [[headingOf(item), "heading"]];
  if (isGroup) lines.push([shorten([...new Set(titlesIn(item))].join(", "), 24), "settings"]);
  for (const setting of (item.settings ?? "").split(/, (?=\w+=)/)) {
    const line = lines.at(-1);
    if (line[1] === "settings" && setting && line[0].length + setting.length < 28) line[0] += `, ${setting}`;
    else lines.push([setting, "settings"]);
  }
  if (item.kind === "kernel") {
    lines.push([[...new Set(item.members.filter((node) => !node.isLeaf).map((node) => node.title))].join(", "), ""]);
  } else if (item.kind !== "update") {
    const value = data.lesson ? `= ${last.values[7]}` : (last.brief ?? "");
    lines.push([item !== last && last.name && !last.isLeaf ? `${last.name} ${value}` : value, "value"]);
  }
  const stray = item.members.find((node) => node.gradient?.[2] && (node === last || node.gradient[2] === "exploding"));
  if (data.lesson) lines.push([last.gradients ? `grad ${last.gradients[7]}` : "", "gradient"]);
  else if (stray) lines.push([`${stray.gradient[2] === "vanishing" ? "▼" : "▲"} ${stray.gradient[1]}`, "alarm"]);
  else lines.push([last.gradient?.[1] ?? "", "gradient"]);
  lines.push([item.members.find((node) => node.mark)?.mark ?? "", "alarm"]);
  return lines.filter(([text]) => text).map(([text, style]) => [shorten(text), style]);
}

function sizeUp(item) {
  item.lines ??= linesOf(item);
  const widths = item.lines.map((line, index) => textWidth(...line) + (item.children && !index ? TOGGLE : 0));
  item.width = Math.max(...widths) + (item.kind === "number" ? 8 : 20);
  item.height = item.lines.length * LINE + (item.kind === "number" ? 0 : 10);
}

function drawItem(item) {
  const { width, height, open } = item;
  const classes = ["item", item.kind, open && "open"];
  if (!open) classes.push(item.members.some((node) => node.result) && "result");
  if (!open) classes.push(item.members.some((node) => node.mark) && "marked");
  const element = make("svg:g", {
    id: item.key,
    class: classes.filter(Boolean).join(" "),
    transform: `translate(${item.left},${item.top})`,
    role: "treeitem",
    "aria-label": fullName(item),
    "aria-level": item.path.length,
  });
  element.append(make("svg:rect", { width, height, rx: item.isLeaf ? 2 : 9 }));
  if (open) element.append(make("svg:text", { class: "heading", x: TOGGLE + 4, y: 18 }, headingOf(item)));
  (open ? [] : item.lines).forEach(([text, style], index) => {
    const x = (width + (item.children && !index ? TOGGLE - 6 : 0)) / 2;
    element.append(
      make("svg:text", { class: style, x, y: (index + 1) * LINE + (item.kind === "number" ? -4 : 1) }, text),
    );
  });
  if (item.children) {
    element.setAttribute("aria-expanded", open);
    const sign = make("svg:path", { d: open ? "M9,13h10" : "M9,13h10M14,8v10" });
    element.append(make("svg:g", { class: "toggle" }, make("svg:rect", { width: 30, height: 28 }), sign));
  }
  return (item.element = element);
}

function drawWire(wire, box) {
  const [{ edge, to }] = wire.links,
    label = (text, [x, y], style = "") => make("svg:text", { x, y: y + 4, class: style }, text);
  const element = make(
    "svg:g",
    { class: "wire", transform: `translate(${box.left},${box.top})` },
    make("svg:path", { d: wire.path }),
  );
  if (wire.ends) element.append(make("svg:path", { class: "head", d: wire.head }));
  if (wire.ends && !to.children) {
    const note = edge.term ? `× ${edge.term.jacobian ? "Jacobian" : shorten(edge.term.slope, 16)}` : edge.note;
    if (edge.slot && !wire.isCrowded) element.append(label(edge.slot, wire.numeral));
    if (note) {
      const [x, y] = wire.middle,
        width = textWidth(note) + 4;
      element.append(
        make("svg:rect", { class: "note", x: x - width / 2, y: y - 7, width, height: 14, rx: 3 }),
        label(note, [x, y], "note"),
      );
    }
  }
  return (wire.element = element);
}

/** An edge to the next step of a loop swings out to the side. */
function drawCarried(link) {
  const side = (item) => [item.left + item.width, item.top + item.height / 2];
  const [[x0, y0], [x1, y1]] = [side(link.from), side(link.to)],
    out = Math.max(x0, x1) + 30 + Math.abs(y0 - y1) / 10;
  const wire = {
    links: [link],
    ends: true,
    numeral: [x1 + 12, y1 - 10],
    middle: [out - 10, (y0 + y1) / 2],
    path: `M${x0},${y0}C${out},${y0 + 14} ${out},${y1} ${x1 + 7},${y1}`,
    head: `M${x1},${y1}l8,-3.5v7Z`,
  };
  drawWire(wire, root).classList.add("carried");
  return wire;
}

function arrange() {
  const carried = connect();
  layOut(root);
  return carried;
}

function drawScene() {
  const carried = arrange();
  Object.assign(root, { left: 0, top: 0 });
  shownItems = visibleItems();
  shownWires = [];
  for (const item of shownItems)
    Object.assign(item, { left: item.parent.left + item.x, top: item.parent.top + item.y });
  for (const box of [root, ...shownItems.filter((item) => item.open)]) {
    for (const wire of box.wires.values()) {
      drawWire(wire, box);
      shownWires.push(wire);
    }
  }
  shownWires.push(...carried.map(drawCarried));
  shownItems.forEach(drawItem);
  scene.replaceChildren();
  const layers = [shownItems.filter((item) => item.open), shownWires, shownItems.filter((item) => !item.open)];
  for (const part of layers.flat()) scene.append(part.element);
}

const FORMATS = {
  gradient: (size) => (size >= 1e300 ? "not finite" : `${+size.toPrecision(2)}`),
  seconds: (time) => (time < 1e-3 ? `${+(time * 1e6).toPrecision(2)} µs` : `${+(time * 1e3).toPrecision(3)} ms`),
  bytes: (size) => {
    const power = Math.min(3, Math.floor(Math.log10(size || 1) / 3));
    return `${+(size / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB"][power]}`;
  },
};

/** Fill the closed items by the logarithm of a measure, or by their kind if `what` is empty. */
function colourBy(what) {
  const amounts = shownItems.map((item) => (what && !item.open ? measure(item, what) : undefined));
  const usual = amounts.filter((amount) => amount > 0 && amount < 1e300).sort((a, b) => a - b);
  const low = usual[0] ?? 1,
    high = usual.at(-1) ?? 1;
  shownItems.forEach(({ element }, index) => {
    const heat = Math.log(amounts[index] / low) / (Math.log(high / low) || 1);
    element.classList.toggle("heated", Boolean(what) && !shownItems[index].open);
    element.style.setProperty("--heat", `${Math.round(100 * Math.min(1, Math.max(0, heat || 0)))}%`);
  });
  const scale = byId("scale");
  scale.hidden = !usual.length;
  if (usual.length) [scale.firstChild.textContent, scale.lastChild.textContent] = [low, high].map(FORMATS[what]);
}
