"""A small automatic differentiation framework. Arrays follow NumPy, networks PyTorch, and transforms JAX."""

import importlib as _importlib
import types as _types
import typing as _typing

from tinygrad_de.arrays import methods as _methods  # noqa: F401 (it gives Tensor its operators)
from tinygrad_de.arrays import random as random
from tinygrad_de.arrays.constants import *  # noqa: F403
from tinygrad_de.arrays.conversion import *  # noqa: F403
from tinygrad_de.arrays.creation import *  # noqa: F403
from tinygrad_de.arrays.elementwise import *  # noqa: F403
from tinygrad_de.arrays.indexing import *  # noqa: F403
from tinygrad_de.arrays.interop import from_dlpack as from_dlpack
from tinygrad_de.arrays.joining import *  # noqa: F403
from tinygrad_de.arrays.matrices import *  # noqa: F403
from tinygrad_de.arrays.padding import *  # noqa: F403
from tinygrad_de.arrays.products import *  # noqa: F403
from tinygrad_de.arrays.random import *  # noqa: F403
from tinygrad_de.arrays.reductions import *  # noqa: F403
from tinygrad_de.arrays.shaping import *  # noqa: F403
from tinygrad_de.arrays.sorting import *  # noqa: F403
from tinygrad_de.arrays.spellings import add_hints as _add_hints
from tinygrad_de.arrays.transcendental import *  # noqa: F403
from tinygrad_de.engine.modes import enable_grad as enable_grad
from tinygrad_de.engine.modes import no_grad as no_grad
from tinygrad_de.engine.tensor import Tensor as Tensor
from tinygrad_de.engine.tracing import TraceError as TraceError
from tinygrad_de.jitting import jit as jit
from tinygrad_de.machine.threads import get_num_threads as get_num_threads
from tinygrad_de.machine.threads import set_num_threads as set_num_threads
from tinygrad_de.transforms import *  # noqa: F403

__version__ = "0.1.0"

# Names that load on first use, with the module that holds each. A module's own name stands for that module.
_LAZY: dict[str, str] = {
    **dict.fromkeys(("CheckpointError", "load", "read_weights", "save"), "files"),
    **dict.fromkeys(("ExportError", "export_onnx"), "files.exporting"),
    **dict.fromkeys(("GradcheckError", "detect_anomaly", "gradcheck", "profile"), "checking"),
    "cdist": "nn.functional",
    "distributed": "distributed",
    "distributions": "distributions",
    "Drawing": "drawing",
    "draw": "drawing",
    "draw_network": "drawing",
    "linalg": "arrays.linalg",
    "models": "models",
    "nn": "nn",
    "tree": "tree",
    "optim": "optim",
    "special": "special",
    "summary": "summaries",
    **dict.fromkeys(("DataLoader", "fit", "training"), "training"),
}

if _typing.TYPE_CHECKING:  # The same names, for editors and type checkers.
    from tinygrad_de import distributed as distributed
    from tinygrad_de import distributions as distributions
    from tinygrad_de import models as models
    from tinygrad_de import nn as nn
    from tinygrad_de import optim as optim
    from tinygrad_de import special as special
    from tinygrad_de import training as training
    from tinygrad_de import tree as tree
    from tinygrad_de.arrays import linalg as linalg
    from tinygrad_de.arrays.arranging import *  # noqa: F403
    from tinygrad_de.arrays.missing import *  # noqa: F403
    from tinygrad_de.arrays.numerical import *  # noqa: F403
    from tinygrad_de.arrays.segments import *  # noqa: F403
    from tinygrad_de.arrays.sets import *  # noqa: F403
    from tinygrad_de.arrays.statistics import *  # noqa: F403
    from tinygrad_de.checking import GradcheckError as GradcheckError
    from tinygrad_de.checking import detect_anomaly as detect_anomaly
    from tinygrad_de.checking import gradcheck as gradcheck
    from tinygrad_de.checking import profile as profile
    from tinygrad_de.drawing import Drawing as Drawing
    from tinygrad_de.drawing import draw as draw
    from tinygrad_de.drawing import draw_network as draw_network
    from tinygrad_de.files import CheckpointError as CheckpointError
    from tinygrad_de.files import load as load
    from tinygrad_de.files import read_weights as read_weights
    from tinygrad_de.files import save as save
    from tinygrad_de.files.exporting import ExportError as ExportError
    from tinygrad_de.files.exporting import export_onnx as export_onnx
    from tinygrad_de.nn.functional import cdist as cdist
    from tinygrad_de.summaries import summary as summary
    from tinygrad_de.training import DataLoader as DataLoader
    from tinygrad_de.training import fit as fit
else:

    def _staples() -> dict[str, object]:
        return _importlib.import_module("tinygrad_de.arrays.staples").FUNCTIONS

    def __getattr__(name: str) -> object:
        if name in _LAZY:
            module = _importlib.import_module(f"tinygrad_de.{_LAZY[name]}")
            found = module if module.__name__.endswith(f".{name}") else getattr(module, name)
        elif not name.startswith("_") and name in _staples():
            found = _staples()[name]
        else:
            raise AttributeError(f"module 'tinygrad_de' has no attribute {name!r}")
        globals()[name] = found
        return found

    def __dir__() -> list[str]:
        """The public names. Python also binds each subpackage here once it is imported, and those are left out."""
        bound = [name for name, x in globals().items() if name[0] != "_" and not isinstance(x, _types.ModuleType)]
        return sorted({*bound, *_LAZY, *_staples(), "__version__", "random"})


_add_hints(globals(), "torch")
