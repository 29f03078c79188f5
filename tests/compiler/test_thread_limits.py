import math
import os
import subprocess
import sys

import pytest

from tinygrad_de.machine import threads

GROUPS = "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000\n", "pod/job/cpu.max": "max 100000\n"}, 2),
        (
            "5:cpuset:/\n4:cpu,cpuacct:/docker/1f",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            0.5,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
    ],
)
def test_the_cpu_quota_is_read_from_either_version_of_control_groups(tmp_path, membership, files, quota):
    assert threads.cpu_quota(tmp_path) == math.inf
    for name, text in {"proc/self/cgroup": membership, **{f"{GROUPS}/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(
    ("variable", "quota", "limit"), [("3", 8, 3), ("4,2", 8, 4), ("", 2.5, 2), ("many", 0.5, 1), ("0", 6, 6)]
)
def test_the_lower_of_the_variable_and_the_quota_holds(monkeypatch, variable, quota, limit):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    assert threads._outside_limit() == limit


def test_omp_num_threads_1_starts_no_thread():
    script = """
import threading, tinygrad_de as td
td.jit(lambda x: td.tanh(x @ x))(td.ones((300, 300)))
assert td.get_num_threads() == threading.active_count() == 1
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, timeout=120)
