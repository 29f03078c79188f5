"""Checkpoints, weights from and for PyTorch, and ONNX export."""

from tinygrad_de.files.checkpoints import load, read_weights, save
from tinygrad_de.files.container import CheckpointError

__all__ = ["CheckpointError", "load", "read_weights", "save"]
