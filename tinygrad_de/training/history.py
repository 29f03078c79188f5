"""The record of a run of `fit`."""

from __future__ import annotations

import functools
import io
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

VALIDATION = "validation_"


def new_figure(panels: int) -> tuple[Figure, list[Axes]]:
    """A figure that pyplot does not keep. A notebook would show such a one twice: as the cell's value, and as open."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8 * panels, 3.6), layout="constrained")
    figure._repr_png_ = functools.partial(_png, figure)  # type: ignore[attr-defined]
    return figure, list(figure.subplots(1, panels, squeeze=False)[0])


def _png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def save_figure(figure: Figure, path: str | PathLike[str] | None) -> Figure:
    if path is not None:
        figure.savefig(path)
    return figure


@dataclass(repr=False)
class History:
    """One number an epoch for the loss and each metric: `history["loss"]`, `history["validation_accuracy"]`.

    Attributes:
        curves: Those lists by name, ready for `pandas.DataFrame`.
        best_epoch: The epoch, counted from 1, with the lowest validation loss. 0 without validation data.
        stopped: Why the run ended: "finished", "patience", "diverged" or "interrupted".

    >>> History({"loss": [0.9, 0.5]})
    History(2 epochs, finished: loss=0.5)
    """

    curves: dict[str, list[float]] = field(default_factory=dict)
    best_epoch: int = 0
    stopped: str = "finished"

    @property
    def epochs(self) -> int:
        """How many epochs were completed."""
        return len(self.curves.get("loss", ()))

    def __getitem__(self, name: str) -> list[float]:
        if name not in self.curves:
            raise KeyError(f"History: there is no curve {name!r}, only {list(self.curves)}")
        return self.curves[name]

    def __contains__(self, name: str) -> bool:
        return name in self.curves

    def latest(self) -> str:
        """The last epoch's numbers, as text."""
        return ", ".join(f"{name}={values[-1]:.4g}" for name, values in self.curves.items() if values)

    def __repr__(self) -> str:
        best = f", best epoch {self.best_epoch}" if self.best_epoch else ""
        return f"History({self.epochs} epochs, {self.stopped}{best}: {self.latest()})"

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """Draw a panel for the loss and for each metric, with matplotlib, and save it if `path` is given."""
        names = [name for name in self.curves if not name.startswith(VALIDATION)]
        figure, panels = new_figure(len(names))
        epochs, marker = range(1, self.epochs + 1), "." if self.epochs < 30 else ""
        for name, panel in zip(names, panels):
            panel.plot(epochs, self[name], marker=marker, label="training")
            if VALIDATION + name in self:
                panel.plot(epochs, self[VALIDATION + name], marker=marker, label="validation")
                panel.axvline(self.best_epoch, color="grey", linestyle=":", label="lowest validation loss")
            panel.set_xlabel("epoch")
            panel.set_ylabel(name, parse_math=False)
            panel.locator_params("x", integer=True)
        panels[0].legend()
        return save_figure(figure, path)
