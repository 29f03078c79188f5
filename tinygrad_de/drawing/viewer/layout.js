// A layered layout of one open box, after those inside it. `v` runs along the flow and `u` across it.

const PAD = 12,
  HEADER = 28,
  SPACE = 20,
  LANE = 8,
  GUTTER = 36;
const flow = { right: false, gap: 26, width: 0, height: 0 };
const toPage = (u, v) => (flow.right ? [v, u] : [u, v]);
const breadth = (item) => (flow.right ? item.height : item.width);
const length = (item) => (flow.right ? item.width : item.height);

/** Rows of cells. A wire that passes a row gets an empty cell there, which the wires of a bundle share. */
function makeRows(box) {
  const wires = [...box.wires.values()];
  const items = [...box.entries.values(), ...box.children, ...box.exits.values()];
  const cellOf = (item) => ({ item, size: item ? breadth(item) : 0, above: [], below: [], u: 0 });
  const cells = new Map(items.map((item) => [item, cellOf(item)]));
  const into = Map.groupBy(wires, (wire) => wire.to),
    outOf = Map.groupBy(wires, (wire) => wire.from);
  const order = [];
  const rank = (cell) => {
    if (cell.rank !== undefined) return cell.rank;
    cell.rank = -1; // Meeting it again, while it has this rank, means a cycle.
    const sources = (into.get(cell.item) ?? []).map((wire) => cells.get(wire.from));
    const ranks = sources.map((source) => rank(source) + 1);
    cell.rank = cell.item.side === "entry" ? 0 : Math.max(1, ...ranks);
    cell.isAside = !cell.item.side && cell.item.kind !== "input" && sources.every((source) => source.isAside);
    order.push(cell);
    return cell.rank;
  };
  cells.forEach(rank);
  const end = Math.max(...order.filter((cell) => !cell.item.side).map((cell) => cell.rank)) + 1;
  for (const cell of order.toReversed()) {
    // Parameters and constants wait until just before their first use.
    const next = (outOf.get(cell.item) ?? []).map((wire) => cells.get(wire.to).rank);
    if (cell.item.side === "exit") cell.rank = end;
    else if (cell.isAside && next.length) cell.rank = Math.max(cell.rank, Math.min(...next) - 1);
  }
  const rows = Array.from({ length: end + 1 }, () => []);
  for (const cell of order) rows[cell.rank].push(cell);
  const passing = new Map();
  for (const wire of wires) {
    const first = cells.get(wire.from),
      last = cells.get(wire.to);
    wire.start = wire.from.open ? wire.from.exits.get(wire.bundle).offset : 0;
    wire.finish = wire.to.open ? wire.to.entries.get(wire.bundle).offset : 0;
    wire.cells = [first];
    for (let row = first.rank + 1; row < last.rank; row++) {
      const key = `${wire.bundle} ${row}`;
      if (!passing.has(key)) rows[row].push(passing.set(key, { ...cellOf(null), rank: row }).get(key));
      wire.cells.push(passing.get(key));
    }
    wire.cells.push(last);
    wire.cells.slice(1).forEach((lower, index) => {
      const upper = wire.cells[index];
      if (upper.rank >= lower.rank || (!lower.item && lower.above.some((pull) => pull.cell === upper))) return;
      const shift = (upper === first ? wire.start : 0) - (lower === last ? wire.finish : 0);
      // The main chain is the last to bend, and then the long wires.
      const isMain = upper.item && lower.item && !(upper.isAside && upper.item.isLeaf);
      const weight = isMain ? 1000 : upper.item || lower.item ? 1 : 30;
      lower.above.push({ cell: upper, shift, weight });
      upper.below.push({ cell: lower, shift: -shift, weight, start: upper === first ? wire.start : 0 });
    });
  }
  return rows;
}

/** Move a row's cells as near to their neighbours on one side as their order allows, by pooling those that collide. */
function settle(row, side, reorder) {
  for (const cell of row) {
    const pulls = cell[side].length ? cell[side] : cell[side === "above" ? "below" : "above"];
    const weightOf = (pull) => (reorder ? 1 : pull.weight);
    const weight = pulls.reduce((sum, pull) => sum + weightOf(pull), 0);
    cell.wish = weight
      ? pulls.reduce((sum, pull) => sum + weightOf(pull) * (pull.cell.u + pull.shift), 0) / weight
      : cell.u;
    cell.weight = cell[side].length ? total(pulls, "weight") : 0.01;
  }
  if (reorder) row.sort((a, b) => Math.round(a.wish - b.wish));
  const pools = [];
  let packed = 0;
  row.forEach((cell, index) => {
    const before = row[index - 1];
    if (before) packed += (before.size + cell.size) / 2 + (before.size && cell.size ? SPACE : SPACE * 0.7);
    cell.u = packed;
    let pool = { cells: [cell], weight: cell.weight, shift: cell.wish - packed };
    while (pools.length && pools.at(-1).shift > pool.shift) {
      const other = pools.pop(),
        weight = other.weight + pool.weight;
      const shift = (other.shift * other.weight + pool.shift * pool.weight) / weight;
      pool = { cells: [...other.cells, ...pool.cells], weight, shift };
    }
    pools.push(pool);
  });
  for (const pool of pools) for (const cell of pool.cells) cell.u += pool.shift;
}

/** Divide the rows into about `count` columns, cutting where few wires cross. */
function columnsOf(rows, count) {
  const sums = [0];
  for (const row of rows) sums.push(sums.at(-1) + row.thickness + flow.gap);
  const starts = [0];
  for (let remaining = count; remaining > 1; remaining--) {
    const from = starts.at(-1),
      share = (sums.at(-1) - sums[from]) / remaining;
    const crossing = (at) => rows[at].reduce((sum, cell) => sum + cell.above.length, 0);
    const cost = (at) => 2 * crossing(at) + (8 * Math.abs(sums[at] - sums[from] - share)) / share;
    const options = [...rows.keys()].filter((at) => at > Math.max(from, 1) && at < rows.length - 1);
    if (options.length) starts.push(options.reduce((best, at) => (cost(at) < cost(best) ? at : best)));
  }
  return starts.map((start, index) => {
    const part = rows.slice(start, starts[index + 1]),
      cells = part.flat();
    const low = Math.min(...cells.map((cell) => cell.u - cell.size / 2));
    const high = Math.max(...cells.map((cell) => cell.u + cell.size / 2));
    const lanes = rows[starts[index + 1]]?.flatMap((cell) => cell.above).length ?? 0;
    return { rows: part, low, size: high - low, lanes, length: sums[start + part.length] - sums[start] };
  });
}

/** As many columns as make the box clearly larger on the screen. */
function wrap(box, rows) {
  const [across, along] = toPage(flow.width, flow.height),
    around = 70 * box.path.length;
  const tangle = (columns) => 0.9 ** Math.min(4, total(columns, "lanes") - (columns.length - 1));
  const scale = (columns) =>
    tangle(columns) *
    Math.min(
      0.95,
      across / (total(columns, "size") + GUTTER * columns.length + LANE * total(columns, "lanes") + around / 2),
      along / (Math.max(...columns.map((column) => column.length)) + around + (columns.length > 1 ? 40 : 0)),
    );
  let best = columnsOf(rows, 1);
  for (let count = 2; count <= Math.min(12, rows.length / 2); count++) {
    const columns = columnsOf(rows, count);
    if (scale(columns) > 1.15 * scale(best)) best = columns;
  }
  return best;
}

/** Give the box its size, its children their places in it, and each of its wires a path. */
function layOut(box) {
  for (const item of box.children) {
    if (item.open) layOut(item);
    else sizeUp(item);
  }
  const rows = makeRows(box);
  for (let sweep = 0; sweep < 9; sweep++) {
    for (const row of sweep % 2 ? rows.toReversed() : rows) settle(row, sweep % 2 ? "below" : "above", sweep < 5);
  }
  for (const row of rows) row.thickness = Math.max(0, ...row.map((cell) => (cell.item ? length(cell.item) : 0)));
  const columns = wrap(box, rows),
    title = box === root ? 0 : headerWidth(box),
    header = box === root ? 0 : HEADER;
  const lanes = Math.max(...columns.map((column) => column.lanes));
  const top = (flow.right ? 0 : header) + (lanes ? 22 + lanes * LANE : PAD);
  let left = PAD + (flow.right ? header : 0),
    bottom = 0;
  if (!flow.right && rows[0].length) left = Math.max(left, title - (rows[0][0].u - columns[0].low)); // Clear of the title.
  for (const column of columns) {
    let v = top;
    for (const row of column.rows) {
      for (const cell of row) {
        const size = cell.item ? length(cell.item) : row.thickness,
          start = v + (row.thickness - size) / (cell.isAside ? 1 : 2);
        Object.assign(cell, {
          u: cell.u - column.low + left,
          top: v,
          bottom: v + row.thickness,
          start,
          end: start + size,
          column,
        });
      }
      if (row.thickness) v += row.thickness + flow.gap;
    }
    Object.assign(column, { right: left + column.size, bottom: v - flow.gap, top });
    left = column.right + GUTTER + LANE * column.lanes;
    bottom = Math.max(bottom, column.bottom + (column.lanes ? 22 + column.lanes * LANE : PAD + 4));
  }
  [box.width, box.height] = toPage(columns.at(-1).right + PAD, bottom);
  box.width = Math.max(box.width, title);
  for (const cell of rows.flat()) {
    const { item } = cell;
    if (item?.side === "entry") Object.assign(cell, { start: 0, end: 0, bottom: flow.right ? 0 : header });
    if (item?.side === "exit") Object.assign(cell, { start: length(box), top: Math.min(cell.top, length(box)) });
    if (item?.side) item.offset = cell.u - breadth(box) / 2;
    else if (item) [item.x, item.y] = toPage(cell.u - cell.size / 2, cell.start);
  }
  route([...box.wires.values()]);
}

function route(wires) {
  const arriving = Map.groupBy(
    wires.filter((wire) => wire.ends && !wire.isCrowded),
    (wire) => wire.to,
  );
  for (const [item, group] of arriving) {
    const pitch = Math.min(data.lesson ? 52 : 26, breadth(item) / (group.length + 1));
    group.sort((a, b) => a.cells.at(-2).u - b.cells.at(-2).u);
    group.forEach((wire, index) => (wire.finish = (index - (group.length - 1) / 2) * pitch));
  }
  const at = (u, v) =>
    toPage(u, v)
      .map((number) => number.toFixed(1))
      .join(",");
  for (const wire of wires) {
    const us = wire.cells.map((cell) => cell.u),
      last = wire.cells.at(-1);
    us[0] += wire.start;
    us[us.length - 1] += wire.finish;
    wire.path = `M${at(us[0], wire.cells[0].end)}`;
    wire.cells.slice(1).forEach((lower, index) => {
      const upper = wire.cells[index],
        [a, b] = us.slice(index),
        { column } = upper;
      const arrival = lower.top - (wire.ends && lower === last ? 6 : 0),
        middle = (upper.bottom + arrival) / 2;
      if (column === lower.column) {
        wire.path += `L${at(a, upper.bottom)}C${at(a, middle)} ${at(b, middle)} ${at(b, arrival)}`;
      } else {
        // Out at the bottom of one column, up the gutter, and in at the top of the next.
        const starts = column.rows.at(-1).flatMap((cell) => cell.below.map((pull) => cell.u + pull.start));
        const lane = new Set(starts.filter((start) => start > a)).size;
        const below = column.bottom + 14 + lane * LANE,
          gutter = column.right + GUTTER / 2 + lane * LANE;
        const above = column.top - 16 - Math.max(0, column.lanes - 1 - lane) * LANE;
        const corners = [
          [a, below],
          [gutter, below],
          [gutter, above],
          [b, above],
        ];
        wire.path += corners.map((corner) => `L${at(...corner)}`).join("");
      }
      // Two wires cross halfway, so a label lies a little later.
      wire.middle =
        column === lower.column
          ? toPage(a + (b - a) * 0.85, middle + (arrival - middle) * 0.25)
          : toPage(b, column.top - 24);
    });
    const u = us.at(-1),
      v = last.start;
    wire.path += `L${at(u, v - (wire.ends ? 6 : 0))}`;
    wire.head = `M${at(u, v)}L${at(u - 3.5, v - 8)}L${at(u + 3.5, v - 8)}Z`;
    wire.numeral = toPage(u + (wire.finish < 0 ? -9 : 9), v - 9);
  }
}
