"""Finding each buffer a place in one block of working memory, which others take over after its last use."""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass

ALIGNMENT = 64
_WORTH_PACKING = 8 << 20
_MOST_WASTE = 1.1
_MOST_PLACES = 2000  # Packing compares each with every other.


@dataclass(eq=False, slots=True)
class Place:
    """So many bytes from `start` on. `taken` and `returned` say when, as the count of places taken so far."""

    start: int
    size: int
    taken: int
    returned: float = math.inf


class Arena:
    """Free memory as `gaps` from a start to an end, in order; and by size, where buffers have lain."""

    def __init__(self) -> None:
        self.size = self.used = self.most_used = 0
        self.gaps: list[tuple[int, int]] = []
        self.vacated: defaultdict[int, list[int]] = defaultdict(list)
        self.places: list[Place] = []

    def take(self, size: int) -> Place:
        """Its start may change until `finish`."""
        size = -(-max(1, size) // ALIGNMENT) * ALIGNMENT
        self.used += size
        self.most_used = max(self.most_used, self.used)
        self.places.append(place := Place(self._find(size), size, len(self.places) + 1))
        return place

    def _find(self, need: int) -> int:
        """The place of an equal buffer, of which each thread still has its share in cache; else the smallest gap."""
        gaps, vacated = self.gaps, self.vacated[need]
        while vacated:
            start = vacated.pop()
            gap = bisect.bisect(gaps, (start, math.inf)) - 1
            if gap >= 0 and start + need <= gaps[gap][1]:
                return self._cut(gap, start, need)
        if fitting := [(end - start, gap) for gap, (start, end) in enumerate(gaps) if end - start >= need]:
            _, gap = min(fitting)
            return self._cut(gap, gaps[gap][0], need)
        start = gaps.pop()[0] if gaps and gaps[-1][1] == self.size else self.size
        self.size = start + need
        return start

    def _cut(self, gap: int, start: int, need: int) -> int:
        first, end = self.gaps[gap]
        self.gaps[gap : gap + 1] = [part for part in ((first, start), (start + need, end)) if part[0] < part[1]]
        return start

    def give_back(self, place: Place) -> None:
        place.returned = len(self.places)
        self.used -= place.size
        self.vacated[place.size].append(place.start)
        gaps, start, end = self.gaps, place.start, place.start + place.size
        gap = bisect.bisect(gaps, (start, end))
        if gap < len(gaps) and gaps[gap][0] == end:
            end = gaps.pop(gap)[1]
        if gap and gaps[gap - 1][1] == start:
            gap -= 1
            start = gaps.pop(gap)[0]
        gaps.insert(gap, (start, end))

    def finish(self) -> int:
        """The arena's size. If gaps waste much of it, all are placed anew, now that their lifetimes are known."""
        if self.size < max(_WORTH_PACKING, _MOST_WASTE * self.most_used) or len(self.places) > _MOST_PLACES:
            return self.size
        starts = _largest_first(self.places)
        size = max([start + place.size for place, start in starts.items()])
        if size >= self.size:
            return self.size
        for place, start in starts.items():
            place.start = start
        return size


def _largest_first(places: list[Place]) -> dict[Place, int]:
    """For each, the lowest start that is clear of the larger ones which are in use at the same time."""
    starts: dict[Place, int] = {}
    for place in sorted(places, key=lambda place: -place.size):
        rivals = [(at, x.size) for x, at in starts.items() if x.taken <= place.returned and place.taken <= x.returned]
        start = 0
        for at, size in sorted(rivals):
            if at >= start + place.size:
                break
            start = max(start, at + size)
        starts[place] = start
    return starts
