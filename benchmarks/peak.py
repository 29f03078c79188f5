"""The processor's peak: multiply-adds on registers alone, on all cores at once."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tinygrad_de as td
from tinygrad_de.compiler.cpu.builder import Builder
from tinygrad_de.engine.dtypes import FLOAT32, INT64
from tinygrad_de.machine.target import host, load

ROUNDS = 20_000_000


def flops():
    """Float32 operations a second."""
    code, lanes, chains, cores = Builder(), host().vector_bytes // 4, host().registers - 4, td.get_num_threads()
    places = [code.offset("%data", FLOAT32, lanes * chain) for chain in range(chains + 1)]
    factor, *sums = (code.load(place, FLOAT32, lanes) for place in places)
    ends = code.literal(0, INT64), code.literal(ROUNDS, INT64)
    for place, total in zip(
        places, code.loop(*ends, sums, lambda _, sums: [code.fmuladd(factor, factor, x) for x in sums])
    ):
        code.store(place, total)
    lines = [*code.declarations, "define void @spin(ptr %data) {", "entry:", *code.lines, "ret void", "}"]
    engine, _ = load("\n".join(lines), host())
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("spin"))
    data, seconds = np.zeros((cores, lanes * (chains + 1)), np.float32), []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(8):
            start = time.perf_counter()
            list(pool.map(spin, [row.ctypes.data for row in data]))
            seconds.append(time.perf_counter() - start)
    return 2 * lanes * chains * ROUNDS * cores / min(seconds)
