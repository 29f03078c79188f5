"""How many planted errors `td.gradcheck` catches and locates, and how often it raises a false alarm.

Run as `python -m benchmarks.gradcheck_trials`.
"""

import argparse
from collections import Counter

import tinygrad_de as td
from tests.checking import trials
from tests.checking.mistakes import MISTAKES

UNLOCATED = {"caught": "caught, but not located", "missed": "missed"}


def planted_errors(cases_per_rule):
    cases, total = trials.cases_by_rule(), Counter()
    print(f"{len(cases)} rules of {len({op for op, _ in cases})} primitives\n")
    print("| Planted error | Trials | Harmless | Caught | Located | Missed |\n|---|---|---|---|---|---|")
    faults = []
    for error in trials.ERRORS:
        counts = Counter()
        for (op, position), found in cases.items():
            for case in found[:: -(-len(found) // cases_per_rule)]:
                outcome = trials.try_planted(op, position, error, case)
                counts[outcome] += 1
                if outcome in UNLOCATED:
                    faults.append(f"{UNLOCATED[outcome]}: {error} in rule {position} of {op}, case {case}")
        print_row(error, counts)
        total += counts
    print_row("all", total)
    print("", *faults, sep="\n")


def print_row(title, counts):
    cells = [counts.total(), counts["harmless"], counts["caught"] + counts["located"], counts["located"]]
    print(f"| {title} | {' | '.join(map(str, cells))} | {counts['missed']} |", flush=True)


def hidden_mistakes():
    """Each is right on the given inputs, so only `explore=True` can find it."""
    outcomes = Counter()
    for name, mistake in MISTAKES.items():
        for kind, gradient in (("mistaken", mistake.wrong), ("right", mistake.right)):
            try:
                td.gradcheck(mistake.function, *mistake.inputs(), gradient=gradient, explore=True)
                outcome = "passed"
            except td.GradcheckError:
                outcome = "failed"
            outcomes[f"{kind} and {outcome}"] += 1
            if (kind == "right") != (outcome == "passed"):
                print(f"{name}: the {kind} gradient {outcome}")
    print(f"\n{len(MISTAKES)} pairs of NumPy gradients: {dict(outcomes)}")


def right_programs(first, count, **options):
    outcomes = Counter()
    for seed in range(first, first + count):
        result = trials.try_right(seed, **options)
        if isinstance(result, td.GradcheckError):
            outcomes["refused as uncheckable" if result.name is None else "false alarms"] += 1
            print(f"program {seed}: {result}")
        else:
            outcomes.update(passed=1, with_kinks=bool(result.kinks), with_unresolved=bool(result.unresolved))
    print(f"\n{count} right programs: {dict(outcomes)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2, help="rows of the op table for each rule and error; 0 skips")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=3000)
    parser.add_argument("--explore", action="store_true", help="check the right programs on other inputs too")
    parser.add_argument("--numpy", action="store_true", help="pass them as NumPy code, with gradient=")
    options = parser.parse_args()
    if options.cases:
        planted_errors(options.cases)
        hidden_mistakes()
    right_programs(options.first_seed, options.programs, explore=options.explore, numpy=options.numpy)
