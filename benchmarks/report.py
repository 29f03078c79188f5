"""Put saved results into docs/performance.md, as tables and a chart."""

import argparse
import importlib.metadata
import itertools
import json
import os
import platform
import re
import statistics
import textwrap
from pathlib import Path

from benchmarks.timing import COMPILED, EAGER, GRAPHED, JIT, TORCH, speedups

RESULTS = Path("output/benchmarks.json")
START, END = "<!-- benchmarks: start -->", "<!-- benchmarks: end -->"
TITLES = {JIT: "`jit`", EAGER: "Eager", TORCH: "PyTorch", COMPILED: "`torch.compile`"}
TITLES |= {GRAPHED: "PyTorch, CUDA graph", "jax": "JAX"}
SPEEDUPS = ("jit against the fastest peer", "Eager against PyTorch")
GROUPS = {
    "workloads": "Small networks",
    "real": "Networks of real size",
    "variants": "The same in other sizes",
    "resnet18": "ResNet-18",
    "sweep": "Sweep",
    "changing": "300 steps, each of a new shape",
    "recurring": "3,000 steps of 60 shapes",
}
CHARTED = ("workloads", "real", "variants", "resnet18", "changing", "recurring")


def describe_machine(device):
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parts = [f"{found[1] if found else platform.machine()}, {cores} cores", f"Python {platform.python_version()}"]
    if device != "cpu":
        import cupy

        parts.insert(0, cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    for name in ("numpy", "llvmlite", "torch", "jax"):
        parts += [f"{name} {package.version}" for package in importlib.metadata.distributions(name=name)][:1]
    return "; ".join(parts)


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 1 else f"{value:.2f}"


def _ratio(value):
    return "" if value is None else f"{value:.2f}x"


def _table(header, lines):
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *lines))


def _cells(row, names, key, scale=1):
    return [_number(row["timings"][name][key] * scale) if name in row["timings"] else "" for name in names]


def _compared(figure):
    return f"{_number(figure['other'])} {figure['unit']} ({figure['against']})" if figure["against"] else ""


def progress_line(result):
    if "timings" not in result:
        return f"{result['name']}: {_number(result['value'])} {result['unit']}  {_compared(result)}"
    times = [f"{name} {_number(timing['seconds'] * 1e6)}" for name, timing in result["timings"].items()]
    ratios = [f"{name} {value:.2f}x" for name, value in zip((JIT, EAGER), speedups(result)) if value]
    return f"{result['name']}: {', '.join(times)} µs; {', '.join(ratios)}"


def _group_tables(group, rows):
    names = [name for name in TITLES if any(name in row["timings"] for row in rows)]
    header = [GROUPS.get(group, group), *map(TITLES.get, names), *SPEEDUPS]
    lines = [[row["name"], *_cells(row, names, "seconds", 1e6), *map(_ratio, speedups(row))] for row in rows]
    if all("peak" in row for row in rows):
        header.append("`jit`'s share of the peak GFLOP/s")
        for line, row in zip(lines, rows):
            share = row["flops"] / row["timings"][JIT]["seconds"] / row["peak"]
            line.append(f"{share:.0%} of {row['peak'] / 1e9:.0f}")
    yield _table(header, lines)
    compilers = [name for name in names if name in (JIT, COMPILED, "jax")]
    if group in ("workloads", "real") and compilers:
        lines = [[row["name"], *_cells(row, compilers, "first_call")] for row in rows]
        yield _table(["First call, in seconds", *map(TITLES.get, compilers)], lines)
    if group == "changing":
        lines = [[row["name"], *_cells(row, names, "megabytes")] for row in rows]
        yield _table(["Megabytes gained in those steps", *map(TITLES.get, names)], lines)


def _slow_operations(rows):
    """Of the many rows, a count at each size, and by name those that are slower than PyTorch at the large one."""
    lines, paragraphs = [], []
    for size, (side, mode) in itertools.product(("small", "large"), enumerate((JIT, EAGER))):
        chosen = [row for row in rows if row["name"].endswith(f", {size}") and {TORCH, mode} <= row["timings"].keys()]
        ratios = sorted((speedups(row)[side], row["name"].removesuffix(f", {size}")) for row in chosen)
        if not ratios:
            continue
        counts = [len(ratios), *[sum(ratio < bar for ratio, _ in ratios) for bar in (1, 0.7)]]
        lines.append([f"{TITLES[mode]}, {size}", *map(str, counts), _ratio(statistics.median(x for x, _ in ratios))])
        if size == "large" and counts[1]:
            paragraphs.append(textwrap.fill(f"{TITLES[mode]}, large. {_by_tenths(ratios)}", 120) + "\n")
    header = ["Single functions and layers", "Rows", "Under 1x PyTorch", "Under 0.7x", "Median"]
    method = "Each row is the quickest of several calls, with gradients. Those of the op table have short last axes.\n"
    return "\n".join([_table(header, lines), method, *paragraphs])


def _by_tenths(ratios):
    """The names of sorted (ratio, name) pairs under 1, grouped by the ratio's first decimal."""
    groups = itertools.groupby([pair for pair in ratios if pair[0] < 1], lambda pair: int(pair[0] * 10))
    return " ".join(f"**Under {(tenth + 1) / 10:g}x:** {'; '.join(x for _, x in group)}." for tenth, group in groups)


def markdown(results):
    sections = [
        f"Measured on {results['machine']}. Times are microseconds a step, medians of {results['rounds']} interleaved "
        "rounds.\n"
    ]
    groups = dict.fromkeys(row["group"] for row in results["rows"])
    for group in [*[name for name in GROUPS if name in groups], *[name for name in groups if name not in GROUPS]]:
        rows = [row for row in results["rows"] if row["group"] == group]
        sections += [_slow_operations(rows)] if group == "operations" else _group_tables(group, rows)
    if results["overheads"]:
        lines = [[x["name"], f"{_number(x['value'])} {x['unit']}", _compared(x)] for x in results["overheads"]]
        sections.append(_table(["Other figures", "Measured", "Compared with"], lines))
    if results["failed"]:
        sections.append(f"These failed to run: {', '.join(results['failed'])}.\n")
    return "\n".join(sections)


def draw_chart(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.22 * len(rows)), layout="constrained")
    for side, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        values = {place: value for place, row in enumerate(rows) if (value := speedups(row)[side])}
        colours = ["#2b7bba" if value >= 1 else "#d1603d" for value in values.values()]
        bars = axes.barh(list(values), [value - 1 for value in values.values()], left=1, color=colours)
        axes.bar_label(bars, [f"{value:.1f}x" for value in values.values()], padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.tick_params("x", labelsize=8)
        axes.set(title=SPEEDUPS[side], xlabel="Speed-up", ylim=(len(rows) - 0.4, -0.6))
        axes.set_xlim(min([1, *values.values()]) / 2, max([1, *values.values()]) * 2.5)
        axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def update_page(page, results):
    """Replace what lies between the page's markers, or add it at the end. The rest of the page stays."""
    chart = Path("images") / f"{page.stem}.png"
    body = markdown(results)
    if rows := [row for group in CHARTED for row in results["rows"] if row["group"] == group]:
        draw_chart(rows, page.parent / chart)
        body = f"![The speed-up of each row]({chart.as_posix()})\n\n{body}"
    text = page.read_text() if page.exists() else "# Performance\n"
    before, _, rest = text.partition(START)
    page.write_text(f"{before.rstrip()}\n\n{START}\n{body}{END}{rest.partition(END)[2] or chr(10)}")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, default=[RESULTS], help="later files replace earlier rows")
    parser.add_argument("--page", type=Path, default=Path("docs/performance.md"))
    arguments = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in arguments.results]
    merged = {kind: {x["name"]: x for run in runs for x in run[kind]} for kind in ("rows", "overheads")}
    failed = [
        name for name in dict.fromkeys(name for run in runs for name in run["failed"]) if name not in merged["rows"]
    ]
    update_page(arguments.page, runs[0] | {kind: [*x.values()] for kind, x in merged.items()} | {"failed": failed})


if __name__ == "__main__":
    main()
