"""Running Graphviz, which is loaded only when a picture needs it."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any


@functools.cache
def _library() -> Any:
    try:
        import pygraphviz
    except ImportError as error:
        raise ImportError(
            f"Drawing: Graphviz cannot be loaded ({error}). On Debian or Ubuntu, run `apt-get install libglib2.0-0 "
            "libx11-6 libxext6 libxrender1 libexpat1 fonts-liberation`; on Fedora, `dnf install glib2 libX11 libXext "
            "libXrender expat liberation-sans-fonts`. Until then .dot, .txt, print() and a graph's .html still work"
        ) from error
    if sys.platform == "linux":
        # The wheel's Fontconfig is older than most systems' font settings, and complains of them at the first text.
        saved = os.dup(2)
        try:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
                pygraphviz.AGraph(string="digraph { a }").draw(format="svg", prog="dot")
        finally:
            os.dup2(saved, 2)
            os.close(saved)
    return pygraphviz


def run_graphviz(source: str, format: str, placed: bool, **attributes: object) -> bytes:
    """Lay a graph out, unless it is `placed` already, and write it in a format."""
    graph = _library().AGraph(string=source)
    graph.graph_attr.update(attributes)
    graph.has_layout = placed
    return bytes(graph.draw(format=format, prog=None if placed else "dot"))
