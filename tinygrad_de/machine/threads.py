"""How many threads compiled code may use. Kept apart from the runtime, so that setting it loads nothing."""

import contextlib
import math
import os
from pathlib import Path

MOST_THREADS = 1024


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time Linux's control groups allow this process, as in `docker run --cpus`."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    quota = math.inf
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # Versions 1 and 2.
        group = Path(name.lstrip("/"))
        # The groups above limit it too, and a container sees its own group as the topmost.
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # No limit is no file, "max" or -1.
                allowed, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                if allowed > 0:
                    quota = min(quota, allowed / period)
    return quota


def _outside_limit() -> int:
    """The quota is rounded down: threads spin while they wait, so one too many gets them all suspended."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # It may list a number for each nesting level.
    limit = int(asked) if asked.isdecimal() and int(asked) else MOST_THREADS
    return max(int(min(limit, cpu_quota())), 1)


_OUTSIDE_LIMIT = _outside_limit()
_count: int | None = None


def get_num_threads() -> int:
    """The number set with `set_num_threads`, or else that of the cores this process may run on.

    The latter is capped by OMP_NUM_THREADS and by a container's CPU quota, as they were at import.
    """
    if _count is not None:
        return _count
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _OUTSIDE_LIMIT)


def set_num_threads(count: int) -> None:
    """Limit the threads of compiled code. Results do not depend on it. NumPy's own threads are not affected.

    A lower number holds at once; a higher one, for programs that are compiled from now on.
    """
    global _count
    if isinstance(count, bool) or not isinstance(count, int) or not 1 <= count <= MOST_THREADS:
        raise ValueError(f"set_num_threads: got {count!r}. Pass a whole number from 1 to {MOST_THREADS}")
    _count = count
