// Selecting, opening and searching, the keys, and the first view.

let selected = null;
const search = byId("search"),
  matches = byId("matches");
const MOST_MATCHES = 40;

function paintSelection() {
  const needed = selected ? ancestors(selected) : null;
  for (const item of shownItems) {
    item.element.classList.toggle("selected", item === selected);
    item.element.classList.toggle(
      "dimmed",
      Boolean(needed) && !item.open && !item.members.some((node) => needed.has(node)),
    );
  }
  for (const { element, links } of shownWires) {
    const isLit =
      Boolean(needed) &&
      links.some((link) => needed.has(link.edge.source) && link.to.members.some((node) => needed.has(node)));
    element.classList.toggle("lit", isLit);
    element.classList.toggle("dimmed", Boolean(needed) && !isLit);
  }
  canvas.setAttribute("aria-activedescendant", selected?.key ?? "");
  if (lesson.at !== null && !selected) paintLesson();
}

function redraw() {
  drawScene();
  colourBy(byId("colour").value);
  paintSelection();
}

function select(item) {
  if (details.contains(document.activeElement)) canvas.focus(); // The panel's buttons are about to go.
  selected = item;
  if (item) describe(item);
  else details.hidden = true;
  paintSelection();
}

/** Open the boxes around an item, select it and show it. */
function goTo(item) {
  for (const box of item.path.slice(0, -1)) box.open = true;
  redraw();
  select(item);
  const scale = Math.max(camera.scale, READABLE),
    centre = (room, start, size) => room / 2 - (start + size / 2) * scale;
  if (wholeScale() >= READABLE) return fit();
  moveCamera(
    centre(canvas.clientWidth, item.left, item.width),
    centre(canvas.clientHeight, item.top, item.height),
    scale,
  );
  bringIntoView(item);
}

/** Open or close a box. It stays where it is on the screen, unless everything fits there. */
function toggle(box) {
  const { left, top } = box;
  box.open = !box.open;
  redraw();
  if (selected) select(box);
  if (wholeScale() >= READABLE) return fit();
  moveCamera(camera.x + (left - box.left) * camera.scale, camera.y + (top - box.top) * camera.scale);
  bringIntoView(box);
}

const itemAt = (event) => shownItems.find((item) => item.element.contains(event.target));
let clicked = null;
canvas.addEventListener("click", (event) => {
  if (camera.dragged || event.detail > 1) return;
  const item = itemAt(event);
  clicked = event.target.closest(".toggle") ? null : item;
  if (item && !clicked) return toggle(item);
  select(item ?? null);
  if (item && !item.open) bringIntoView(item);
});
// The first click may have moved the picture, so the second counts for the same item.
canvas.addEventListener("dblclick", () => clicked?.children && toggle(clicked));

let found = [],
  chosen = 0;
function listMatches() {
  const options = found.slice(0, MOST_MATCHES).map((item, index) =>
    make(
      "div",
      {
        role: "option",
        "aria-selected": index === chosen,
        mousedown: (event) => (event.preventDefault(), choose(index)),
      },
      fullName(item),
      item.name ? "" : item.path.findLast((box) => box.name)?.name.replace(/^/, "  in "),
    ),
  );
  matches.replaceChildren(make("p", {}, `${found.length} found`), ...options);
  matches.hidden = !search.value.trim();
  search.setAttribute("aria-expanded", !matches.hidden);
  options[chosen]?.scrollIntoView({ block: "nearest" });
}
function choose(index) {
  if (!found[index]) return;
  chosen = index;
  canvas.focus();
  goTo(found[index]);
}
function find() {
  const query = search.value.trim().toLowerCase(),
    isExact = (item) => item.name?.toLowerCase() === query;
  found = [...boxes, ...distinct(nodes)].filter(
    (item) => item.kind !== "number" && fullName(item).toLowerCase().includes(query),
  );
  found.sort(
    (a, b) =>
      isExact(b) - isExact(a) || (a.kind === "part") - (b.kind === "part") || lastOf(a).number - lastOf(b).number,
  );
  chosen = 0;
  listMatches();
}
search.addEventListener("input", find);
search.addEventListener("focus", listMatches);
search.addEventListener("blur", () => {
  matches.hidden = true;
  search.setAttribute("aria-expanded", false);
});
search.addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "Enter") choose(chosen);
  else if (event.key === "Escape") canvas.focus();
  else if (step) {
    chosen = Math.max(0, Math.min(chosen + step, found.length - 1, MOST_MATCHES - 1));
    listMatches();
  } else return;
  event.preventDefault();
  event.stopPropagation();
});

function moveSelection(step) {
  const next = shownItems[selected ? shownItems.indexOf(selected) + step : 0];
  if (!next) return;
  select(next);
  bringIntoView(next);
}
function closeOrLeave() {
  if (selected?.open) toggle(selected);
  else if (selected && selected.parent !== root) select(selected.parent);
}
const KEYS = {
  ArrowDown: () => moveSelection(1),
  ArrowUp: () => moveSelection(-1),
  ArrowRight: () => (selected?.children && !selected.open ? toggle(selected) : moveSelection(1)),
  ArrowLeft: closeOrLeave,
  Enter: () => selected?.children && toggle(selected),
  Escape: () => select(null),
  "+": () => zoom(1.25),
  "=": () => zoom(1.25),
  "-": () => zoom(0.8),
  0: fit,
  "/": () => (search.focus(), search.select()),
  "?": showKeys,
  n: () => data.lesson && stepTo(lesson.at === null ? 0 : lesson.at + 1),
  p: () => lesson.at !== null && stepTo(lesson.at - 1),
};
addEventListener("keydown", (event) => {
  const { key, target } = event,
    isArrow = key.startsWith("Arrow");
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("#search, select")) return;
  if ((key === "Enter" && target.matches("button")) || (isArrow && target.matches("input"))) return;
  if (isArrow && (event.shiftKey || data.picture)) {
    const [x, y] = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[key];
    moveCamera(camera.x + 60 * x, camera.y + 60 * y);
  } else if (Object.hasOwn(KEYS, key)) KEYS[key]();
  else return;
  event.preventDefault();
});

/** Open boxes, a level at a time, while all stays readable. Of steps that do not all fit, the first may. */
function openWhatFits() {
  const holdsMore = (box) =>
    box.starts === "room" && !box.open && box.members.filter((node) => !node.isLeaf).length > 1;
  const attempt = (some) => {
    for (const box of some) box.open = true;
    if (some.length && visibleItems().length < 400 && (arrange(), wholeScale() >= READABLE)) return true;
    for (const box of some) box.open = false;
    return false;
  };
  const outermost = root.children.filter((item) => !item.isLeaf);
  if (outermost.length === 1 && outermost[0].children && outermost[0].starts !== "closed") outermost[0].open = true;
  const isFirstStep = (box) => box.parent.kind === "steps" && box === box.parent.children.find((item) => item.children);
  const isLaterStep = (box) => box.parent.kind === "steps" && !isFirstStep(box);
  for (let level = 0; level < 12; level++) {
    const closed = visibleItems().filter(holdsMore);
    if (!attempt(closed) && !attempt(closed.filter((box) => !isLaterStep(box)))) break;
  }
}

function firstView() {
  Object.assign(flow, { width: canvas.clientWidth - MARGIN, height: canvas.clientHeight - 44 });
  const turn = (right) => Object.assign(flow, { right, gap: data.lesson ? (right ? 110 : 58) : right ? 34 : 26 });
  if (data.lesson && boxes.every((box) => box.kind === "composite")) for (const box of boxes) box.open = true;
  turn(data.direction === "right");
  openWhatFits();
  if (!data.direction && flow.width > flow.height && nodes.length < 60) {
    // A short graph reads as a line.
    turn(true);
    const width = flow.width;
    flow.width = Infinity;
    arrange();
    flow.width = width;
    turn(wholeScale() >= 0.95);
  }
  redraw();
  fit();
}

function showPicture({ address, width, height, text }) {
  Object.assign(root, { width: width * 1.33, height: height * 1.33 });
  scene.replaceChildren(
    make("svg:image", { href: address, width: root.width, height: root.height, "aria-label": text }),
  );
  byId("help").hidden = true;
  document.querySelector("header").hidden = true;
  canvas.setAttribute("role", "img");
  fit();
}

const onClick = (id, action) => byId(id).addEventListener("click", action);
onClick("zoom-in", KEYS["+"]);
onClick("zoom-out", KEYS["-"]);
onClick("fit", fit);
onClick("help", showKeys);
onClick("next", KEYS.n);
onClick("previous", KEYS.p);
onClick("teach", () => stepTo(lesson.at === null ? 0 : null));
onClick("theme", () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
byId("progress").addEventListener("input", (event) => stepTo(+event.target.value));
byId("colour").addEventListener("change", (event) => colourBy(event.target.value));
for (const option of [...byId("colour").options].slice(1)) option.disabled = measure(root, option.value) === undefined;
byId("title").textContent = data.title;

// A button for each kind of mark, such as "first NaN", goes to the nodes that have it, one after another.
const marksOf = (node) => node.mark?.split("; ") ?? [];
for (const mark of new Set(nodes.flatMap(marksOf))) {
  const marked = nodes.filter((node) => marksOf(node).includes(mark));
  const click = () => goTo(marked[(marked.indexOf(selected) + 1) % marked.length]);
  byId("teach").before(make("button", { class: "alarm", click }, mark[0].toUpperCase() + mark.slice(1)));
}
byId("teach").hidden = !data.lesson;
if (data.lesson) prepareLesson();

// A notebook may load the page while its cell is hidden, so the first view waits until there is room.
let lastSize = "";
function onResize() {
  const size = `${innerWidth} ${innerHeight}`;
  if (!canvas.clientWidth || !canvas.clientHeight || size === lastSize) return;
  const isFirst = !lastSize,
    isWider = lastSize.split(" ")[0] !== `${innerWidth}`;
  lastSize = size;
  if (data.picture) showPicture(data.picture);
  else if (isFirst) firstView();
  else if (isWider) {
    Object.assign(flow, { width: canvas.clientWidth - MARGIN, height: canvas.clientHeight - 44 });
    redraw();
    fit();
  }
}
addEventListener("resize", onResize);
onResize();
