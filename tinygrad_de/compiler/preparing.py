"""The stage between tracing and lowering on the CPU. Its rewrites match primitives, never layers."""

from tinygrad_de.compiler import blocking
from tinygrad_de.compiler.convolutions import by_winograd, gathered
from tinygrad_de.compiler.factoring import with_merged_passes, with_one_slope
from tinygrad_de.compiler.lines import by_ranks, running_totals
from tinygrad_de.compiler.rewriting import Rewriter
from tinygrad_de.compiler.simplify import simplify
from tinygrad_de.engine.tracing import Symbol
from tinygrad_de.ops.movement import OVERLAP_ADD, WINDOWS
from tinygrad_de.ops.reduction import CUMSUM
from tinygrad_de.ops.sorting import ARGSORT
from tinygrad_de.programs.program import Program


def prepare(program: Program) -> tuple[Program, dict[Symbol, Symbol]]:
    """Simplify a program, and rewrite it. Also returns the step that each new one was made from."""
    program, originals = simplify(program)
    program = with_merged_passes(program, originals)
    program = with_one_slope(program, originals)
    for op, rule in ((OVERLAP_ADD, gathered), (WINDOWS, by_winograd), (ARGSORT, by_ranks), (CUMSUM, running_totals)):
        if any(step.op is op for step in program.steps):
            program = Rewriter(program, originals).apply(rule)
    if any(map(blocking.grows, program.steps)):
        program = blocking.Blocking(program).apply(Rewriter(program, originals))
    return program, originals
