"""ONNX export: trace at several batch sizes, merge the traces, and convert each primitive."""

from tinygrad_de.files.exporting.errors import ExportError
from tinygrad_de.files.exporting.export import export_onnx

__all__ = ["ExportError", "export_onnx"]
