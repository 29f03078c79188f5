"""Using threads only while they pay.

What it costs to move data between cores depends on which cores the system happens to give us, and on what else runs.
Results are the same either way, so a short program simply tries both from time to time.
"""

import statistics
from time import perf_counter

_PERIOD, _SAMPLE = 500, 9


class Pacer:
    """Ask it before each call. A call's time is taken up to the next call, so no Python runs after native code."""

    def __init__(self) -> None:
        self.threaded, self.calls, self.starts = True, 0, [0.0] * (2 * _SAMPLE + 1)

    def wants_threads(self) -> bool:
        self.calls += 1
        phase = self.calls % _PERIOD - 2 * _SAMPLE
        if 0 <= phase <= 2 * _SAMPLE:
            self._sample(phase)
        return self.threaded

    def _sample(self, phase: int) -> None:
        """Time some calls as they are and some the other way, then keep the faster."""
        self.starts[phase] = perf_counter()
        if phase == _SAMPLE:
            self.threaded = not self.threaded
        elif phase == 2 * _SAMPLE:
            times = [end - start for start, end in zip(self.starts, self.starts[1:])]
            if statistics.median(times[:_SAMPLE]) < statistics.median(times[_SAMPLE:]):
                self.threaded = not self.threaded
