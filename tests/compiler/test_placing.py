"""Buffers that are in use together never share memory, and little of the arena is wasted."""

import itertools

import numpy as np
import pytest

from tinygrad_de.compiler.placing import ALIGNMENT, Arena

MEGABYTE = 1 << 20


@pytest.mark.parametrize("seed", range(10))
def test_places_in_use_together_are_apart(seed):
    random, arena, held, together = np.random.default_rng(seed), Arena(), [], set()
    for _ in range(200):
        if held and random.random() < 0.47:
            arena.give_back(held.pop(random.integers(len(held))))
        else:
            held.append(arena.take(int(2 ** random.uniform(0, 24 if seed % 2 else 12))))
            together.update(itertools.product(held[:-1], held[-1:]))
    size = arena.finish()
    assert all(a.start + a.size <= b.start or b.start + b.size <= a.start for a, b in together)
    assert all(x.start % ALIGNMENT == 0 and x.start + x.size <= size for x in arena.places)


def test_a_small_buffer_that_lasts_does_not_split_the_room_of_a_large_one():
    arena = Arena()
    first = arena.take(10 * MEGABYTE)
    arena.take(MEGABYTE)
    arena.give_back(first)
    arena.take(12 * MEGABYTE)
    assert arena.finish() == 13 * MEGABYTE
