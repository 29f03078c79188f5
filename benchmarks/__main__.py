"""Time tinygrad_de beside PyTorch and JAX, print the tables and save them as JSON.

Examples:
  python -m benchmarks                          every row, in 20 to 30 minutes
  python -m benchmarks workloads real           some groups; --list shows them all
  python -m benchmarks net5 'conv*' --with jit,jax
  python -m benchmarks 'linalg.*' F.gelu        single functions, from the group operations
  python -m benchmarks.report                   put the saved results into docs/performance.md
"""

import argparse
import fnmatch
import json
import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import changing, operations, overheads, report
from benchmarks.rows import CONTENDERS, all_rows, compile_row
from benchmarks.timing import measure


def all_jobs(device, names, rounds):
    """Triples of a group, a name, and a function that gives results."""
    for row in all_rows(device):
        yield row.group, row.name, lambda row=row: [measure(row, names, rounds)]
    if device == "cpu":
        yield from changing.jobs(names)
        yield from (("overheads", name, job) for name, job in overheads.FIGURES.items())
        yield from operations.jobs(names)


def compile_ahead(rows, device, names, workers):
    """Timing must go one row at a time, but compiling need not. A row that fails here is reported when it is timed."""
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for name, done in [(name, pool.submit(compile_row, name, device, names)) for name in rows]:
            print(f"{name}: {'not compiled' if done.exception() else 'compiled'}", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of rows or groups, with wildcards")
    parser.add_argument("--with", dest="names", default=",".join(CONTENDERS), help="whom to time (%(default)s)")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=5, help="turns for each library; the median counts")
    parser.add_argument("--output", type=Path, default=report.RESULTS, help="the JSON file (%(default)s)")
    parser.add_argument("--ahead", type=int, default=0, metavar="N", help="first compile the rows in N processes")
    parser.add_argument("--list", action="store_true", help="print the rows' names and stop")
    arguments = parser.parse_args()
    arguments.names = arguments.names.split(",")
    if not set(arguments.names) <= set(CONTENDERS):
        parser.error(f"--with takes some of {','.join(CONTENDERS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main():
    arguments = parse_arguments()

    def chosen(*names):
        return any(fnmatch.fnmatch(name, pattern) for name in names for pattern in arguments.patterns)

    jobs = [job for job in all_jobs(arguments.device, arguments.names, arguments.rounds) if chosen(*job[:2])]
    if arguments.list:
        print(*[f"{group}: {name}" for group, name, _ in jobs], sep="\n")
        return
    if not jobs:
        sys.exit(f"no row matches {' '.join(arguments.patterns)}. See the names with --list")
    results = {"machine": report.describe_machine(arguments.device), "rounds": arguments.rounds}
    results |= {"rows": [], "overheads": [], "failed": []}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    if arguments.ahead > 0:
        compile_ahead([name for _, name, _ in jobs], arguments.device, arguments.names, arguments.ahead)
    for _, name, job in jobs:
        try:
            for result in job():
                if "flops" in result and arguments.device == "cpu":
                    from benchmarks import peak  # It needs LLVM, which a machine with a GPU may lack.

                    result["peak"] = peak.flops()  # On a shared machine it moves from one minute to the next.
                results["rows" if "timings" in result else "overheads"].append(result)
                print(report.progress_line(result), flush=True)
        except Exception:  # One broken row should not cost the others. The exit status reports it.
            traceback.print_exc()
            results["failed"].append(name)
        arguments.output.write_text(json.dumps(results, indent=1))  # A run that is cut short keeps its rows.
    print(f"\n{report.markdown(results)}\nSaved in {arguments.output}")
    if results["failed"]:
        sys.exit(f"failed: {', '.join(results['failed'])}")


if __name__ == "__main__":
    main()
