// Stepping through the forward and the backward pass of a small graph. Every number comes with the data.

const lesson = { steps: [], at: null };

function prepareLesson() {
  const computed = nodes.filter((node) => !node.isLeaf),
    results = nodes.filter((node) => node.result);
  nodes
    .filter((node) => !node.name && node.kind !== "number")
    .forEach((node, index) => (node.symbol = `v${index + 1}`));
  const name = (node) => node.name ?? node.symbol ?? node.brief,
    value = (node) => node.values[7];
  const isPlain = results.length === 1 && results[0].size === 1;
  const goal = isPlain ? name(results[0]) : "Σ",
    gradient = (node) => `∂${goal}/∂${name(node)}`;
  const given = nodes.filter((node) => node.isLeaf && node.kind !== "number");
  const steps = [
    {
      phase: "Forward",
      lines: ["The values that are given:", given.map((node) => `${name(node)} = ${value(node)}`).join(",  ")],
    },
  ];
  for (const node of computed) {
    const call = (text) => `${node.title}(${node.edges.map((edge) => text(edge.source)).join(", ")})`;
    steps.push({
      phase: "Forward",
      node,
      computes: node,
      edges: node.edges,
      lines: [`${name(node)} = ${call(name)}`, `= ${call(value)} = ${value(node)}`],
    });
  }
  const seeds = results.filter((node) => node.gradients).map((node) => [node, node.size === 1 ? "1" : "ones"]);
  const start = isPlain
    ? "The backward pass starts at the result."
    : "The backward pass starts at Σ, the sum of all results.";
  steps.push({
    phase: "Backward",
    node: results[0],
    totals: seeds,
    lines: [start, seeds.map(([node, seed]) => `${gradient(node)} = ${seed}`).join(",  ")],
  });
  const sums = new Map(seeds),
    bracket = (text) => (text.startsWith("-") ? `(${text})` : text);
  for (const term of data.lesson) {
    const node = nodes[term.node],
      edge = node.edges[term.edge],
      { source } = edge,
      earlier = sums.get(source);
    const slope = `∂${name(node)}/∂${name(source)}`,
      times = term.jacobian ? "@" : "×";
    edge.term = term;
    sums.set(source, term.total);
    steps.push({
      phase: "Backward",
      node,
      edges: [edge],
      reveals: edge,
      totals: [[source, term.total]],
      lines: [
        `Local derivative of ${node.title}: ${slope} = ${term.slope}`,
        `Product: ${gradient(node)} ${times} ${slope} = ${node.gradients[7]} ${times} ${term.jacobian ? "Jacobian" : bracket(term.slope)} = ${term.product}`,
        earlier
          ? `Sum: ${gradient(source)} = ${earlier} + ${bracket(term.product)} = ${term.total}`
          : `So far ${gradient(source)} = ${term.total}`,
      ],
    });
  }
  const found = given.filter((node) => node.gradients).map((node) => `${gradient(node)} = ${node.gradients[7]}`);
  lesson.steps = [...steps, { phase: "Done", lines: ["Every edge has sent its share back:", found.join(",  ")] }];
  byId("progress").max = lesson.steps.length - 1;
}

/** Hide the numbers that the steps so far have not reached. */
function paintLesson() {
  const done = lesson.steps.slice(0, lesson.at + 1),
    step = done.at(-1);
  const computed = new Set(done.map((x) => x.computes)),
    revealed = new Set(done.map((x) => x.reveals));
  const totals = new Map(done.flatMap((x) => x.totals ?? []));
  for (const item of shownItems.filter((item) => !item.open)) {
    const last = lastOf(item),
      line = item.element.querySelector(".gradient");
    item.element.classList.toggle("pending", !last.isLeaf && !computed.has(last));
    item.element.classList.toggle("selected", item === step.node);
    if (line) line.textContent = totals.has(last) ? shorten(`grad ${totals.get(last)}`) : "";
  }
  for (const { element, links } of shownWires) {
    element.classList.toggle("pending", !revealed.has(links[0].edge));
    element.classList.toggle(
      "lit",
      links.some((link) => step.edges?.includes(link.edge)),
    );
  }
}

/** Go to a step, or with null leave the lesson. */
function stepTo(number) {
  const wasActive = lesson.at !== null;
  lesson.at = number === null ? null : Math.min(Math.max(number, 0), lesson.steps.length - 1);
  byId("lesson").hidden = number === null;
  byId("teach").setAttribute("aria-pressed", number !== null);
  if (number !== null && !wasActive) for (const box of boxes) box.open = true;
  select(null);
  redraw();
  if (number === null || !wasActive) fit();
  if (number === null) return;
  const { phase, lines, node } = lesson.steps[lesson.at];
  const heading = `${phase}, step ${lesson.at + 1} of ${lesson.steps.length}`;
  byId("explanation").replaceChildren(...[heading, ...lines].map((line) => make("p", {}, line)));
  byId("progress").value = lesson.at;
  if (node) bringIntoView(visible(node), Math.max(camera.scale, READABLE));
}
