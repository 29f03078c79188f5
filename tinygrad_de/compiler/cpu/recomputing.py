"""Making a large array again where it is needed again, if that takes one cheap pass over arrays that are kept anyway.

Such are the outputs of normalisations, which the backward pass needs long after they have left the caches.
"""

import itertools
from collections import defaultdict

from tinygrad_de.compiler.cpu.schedule import is_light, traffic
from tinygrad_de.compiler.expressions import Buffer
from tinygrad_de.compiler.plan import Launch, Plan, Step

_LARGE_BYTES = 256 * 1024
_FORGOTTEN = 8 << 20  # After so many bytes of other work, an array has left the nearer caches.


def with_recomputing(plan: Plan) -> Plan:
    steps, given = list(plan.steps), set(plan.arguments)
    moved = list(itertools.accumulate(traffic(x.kernel) if isinstance(x, Launch) else 0 for x in steps))
    if not steps or moved[-1] < _FORGOTTEN:
        return plan
    uses: defaultdict[Buffer, list[int]] = defaultdict(list)
    writes: defaultdict[Buffer, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        for buffer in dict.fromkeys(step.buffers()):
            uses[buffer].append(position)
        for buffer in step.written() if isinstance(step, Launch) else step.buffers():
            writes[buffer].append(position)

    def makers_of(buffer: Buffer, late: int) -> list[Launch]:
        """The launches that fill a buffer, if they are cheap and could run again just before the position `late`."""
        writers = [steps[position] for position in writes[buffer]]
        makers = [x for x in writers if isinstance(x, Launch) and x.written() == {buffer} and is_light(x.kernel)]
        sources = {x for maker in makers for x in maker.buffers()} - {buffer}
        large = [x for x in sources if 8 * x.bytes > buffer.bytes]
        kept = len(large) <= 1 and all(x in given or (x in uses and uses[x][-1] >= late) for x in large)
        changed = any(writes[buffer][0] < position < late for x in sources for position in writes.get(x, ()))
        return makers if len(makers) == len(writers) and kept and not changed else []

    repeats: defaultdict[int, list[Step]] = defaultdict(list)
    for buffer in [x for x in writes if x not in given and x.bytes >= _LARGE_BYTES and len(uses[x]) > 2]:
        early, late = max(itertools.pairwise(uses[buffer]), key=lambda pair: moved[pair[1]] - moved[pair[0]])
        if moved[late - 1] - moved[early] < _FORGOTTEN or writes[buffer][-1] >= early:
            continue
        if makers := makers_of(buffer, late):
            again = {buffer: Buffer(buffer.dtype, buffer.size, buffer.device)}
            repeats[late] += [maker.rehoused(again) for maker in makers]
            while uses[buffer][-1] >= late:
                position = uses[buffer].pop()
                steps[position] = steps[position].rehoused(again)
    if not repeats:
        return plan
    steps = [x for position, step in enumerate(steps) for x in (*repeats[position], step)]
    return Plan(steps, plan.arguments, plan.fallible)
