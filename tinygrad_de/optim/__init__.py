"""Optimizers, learning-rate schedules, averaged weights and gradient clipping, under PyTorch's names."""

from tinygrad_de.arrays.spellings import add_hints as _add_hints
from tinygrad_de.optim import lr_scheduler, swa_utils
from tinygrad_de.optim.base import Optimizer
from tinygrad_de.optim.clipping import clip_grad_norm_, clip_grad_value_
from tinygrad_de.optim.first_order import SGD, Adam, AdamW, RMSprop
from tinygrad_de.optim.lbfgs import LBFGS

__all__ = [
    "LBFGS",
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "clip_grad_norm_",
    "clip_grad_value_",
    "lr_scheduler",
    "swa_utils",
]

_add_hints(globals(), "optim")
_add_hints(vars(lr_scheduler), "optim")
