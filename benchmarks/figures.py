"""Single figures, and the fresh processes that measure those of memory."""

import os
import subprocess
import sys
from pathlib import Path


def figure(name, unit, value, other=None, against=""):
    """`other` is the same figure for `against`, a peer."""
    return {"name": name, "unit": unit, "value": float(value), "other": other and float(other), "against": against}


def in_new_process(code, **environment):
    """The numbers that some Python code prints."""
    root = Path(__file__).parent.parent
    output = subprocess.check_output([sys.executable, "-c", code], cwd=root, env=os.environ | environment, text=True)
    return [float(word) for word in output.split()]


def call_in_new_process(function, *arguments):
    return in_new_process(f"import {function.__module__} as module; module.{function.__name__}(*{arguments!r})")


def megabytes(field):
    """Of this process, on Linux: "VmRSS" is the resident size, and "VmHWM" its highest so far."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024
