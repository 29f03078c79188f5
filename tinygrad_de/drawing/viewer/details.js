// The panel that describes the selected node or box.

const details = byId("details");
const MOST_LINKS = 30;

const tableOf = (rows) =>
  make(
    "table",
    {},
    ...rows
      .filter((row) => row.slice(1).some(Boolean))
      .map(([name, ...cells]) => make("tr", {}, make("th", {}, name), ...cells.map((cell) => make("td", {}, cell)))),
  );
const section = (title, ...parts) => (parts.some(Boolean) ? [make("h3", {}, title), ...parts] : []);

function linksTo(items, prefixes = []) {
  const links = items
    .slice(0, MOST_LINKS)
    .map((item, index) => make("button", { class: "link", click: () => goTo(item) }, prefixes[index], fullName(item)));
  return items.length > MOST_LINKS ? [...links, make("p", {}, `and ${items.length - MOST_LINKS} more`)] : links;
}

function statisticsOf(node) {
  const columns = [
    ["value", node.values],
    ["gradient", node.gradients],
  ].filter(([, fields]) => fields);
  const row = (name, text) => [name, ...columns.map(([, fields]) => text(fields))];
  const share = (index) => (fields) => (+fields[index] ? `${+(100 * fields[index]).toPrecision(3)}%` : "");
  const spread = ["least", "greatest", "mean", "deviation"].map((name, index) => row(name, (fields) => fields[index]));
  const shares = ["zero", "NaN", "infinite"].map((name, index) => row(name, share(4 + index)));
  if (!columns.length) return null;
  const rows =
    node.size > 1
      ? [row("elements", (fields) => fields[7]), ...spread, ...shares]
      : [row("number", (fields) => fields[7])];
  return tableOf([["", ...columns.map(([name]) => name)], ...rows]);
}

function showPanel(...parts) {
  const dismiss = make("button", { class: "dismiss", "aria-label": "Close the panel", click: () => select(null) }, "×");
  details.replaceChildren(dismiss, ...parts.filter(Boolean));
  details.hidden = false;
  details.scrollTop = 0;
}

function describe(item) {
  const last = lastOf(item),
    inside = new Set(item.members),
    site = data.sites[last.site];
  const amount = (what) => (measure(item, what) === undefined ? "" : FORMATS[what](measure(item, what)));
  const operations = (some) => some.filter((node) => !node.isLeaf).length;
  const parameters = (some) => distinct(some.filter((node) => node.kind === "parameter"));
  const upstream = [...ancestors(item)].filter((node) => !inside.has(node)).sort((a, b) => a.number - b.number);
  const edges = item.members.flatMap((node) => node.edges).filter((edge) => !inside.has(edge.source));
  const sources = item.children
    ? [...new Set(edges.map((edge) => visible(edge.source)))]
    : edges.map((edge) => edge.source);
  const users = nodes.filter((node) => !inside.has(node) && node.edges.some((edge) => inside.has(edge.source)));
  const named = distinct(upstream.filter((node) => node.isLeaf && node.name));
  const mark = item.members.find((node) => node.mark)?.mark,
    own = item.children ? parameters(item.members) : [];
  showPanel(
    item.children && make("button", { class: "dismiss", click: () => toggle(item) }, item.open ? "Close" : "Open"),
    make("h2", {}, fullName(item)),
    mark && make("p", { class: "alarm" }, mark),
    tableOf([
      ["kind", item.kind],
      [
        "inside",
        item.path
          .slice(0, -1)
          .filter((box) => box.kind !== "part")
          .map(fullName)
          .slice(-2)
          .join(" › "),
      ],
      ["settings", item.settings],
      ["input shapes", [...new Set(edges.map((edge) => edge.source.shape))].slice(0, 4).join(", ")],
      ["shape", [last.shape, last.dtype].filter(Boolean).join(" ")],
      ["holds", item.children && count(operations(item.members), "operation")],
      ["weights", own.length && total(own, "size").toLocaleString("en")],
      ["gradient", last.gradient?.slice(1).filter(Boolean).join(", ")],
      ["time", amount("seconds")],
      ["memory", amount("bytes")],
      ["notes", item.notes?.join("; ")],
    ]),
    ...section("Source", site && make("p", {}, site[0], make("code", {}, site[1]))),
    ...section(item.children ? "Its last result" : "Statistics", statisticsOf(last)),
    ...section("Parameters", ...linksTo(own)),
    ...section("Inputs", ...linksTo(sources, item.children ? [] : edges.map((edge) => edge.slot && `${edge.slot}. `))),
    ...section("Used by", ...linksTo([...new Set(users.map(visible))])),
    ...section(
      "Depends on",
      upstream.length &&
        make(
          "p",
          {},
          [count(operations(upstream), "operation"), count(parameters(upstream).length, "parameter")].join(", "),
        ),
      ...linksTo(named),
    ),
  );
}

function showKeys() {
  showPanel(
    make("h2", {}, "Keys"),
    tableOf([
      ["↓ ↑", "select the next or the previous thing"],
      ["→ ←", "open or close it. So do Enter, a double click, and its + or −"],
      ["Shift + arrows", "pan, as dragging does"],
      ["+ − 0", "zoom in, zoom out, show all"],
      ["/", "search"],
      ["n p", data.lesson && "the next or the previous step"],
      ["Esc", "select nothing"],
      ["1, 2", "at an arrowhead: which operand it is"],
    ]),
  );
}
