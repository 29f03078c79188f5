"""NARX: the next value of a series from its own last values and those of outside series."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tinygrad_de import nn
from tinygrad_de.arrays.arguments import as_count
from tinygrad_de.arrays.joining import concatenate
from tinygrad_de.engine.modes import no_grad
from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.training.data import check_columns, check_finite, equal_rows, to_array
from tinygrad_de.training.recurrent import feed_back
from tinygrad_de.training.tasks import in_mode, to_model
from tinygrad_de.transforms import scan


def lagged_windows(
    series: Any, outside: Any = None, *, lags: int, outside_lags: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets for predicting `series[t]` from the rows before `t`, for each `t` that has enough of them.

    A row of inputs is `series[t - lags : t]`, then `outside[t - outside_lags : t]` flattened. `series` has shape
    `(T,)`, and `outside` `(T,)` or `(T, columns)`. `outside_lags` is `lags` by default.

    >>> lagged_windows([1, 2, 3, 4], [10, 20, 30, 40], lags=2, outside_lags=1)
    (array([[ 1.,  2., 20.],
           [ 2.,  3., 30.]]), array([3., 4.]))
    """
    table = _table(series, outside, "lagged_windows")
    return _windows(table, *_lags(lags, outside_lags, table, "lagged_windows"))


def _table(series: Any, outside: Any, operation: str) -> np.ndarray:
    """The series in column 0 and the outside series after it, in float64."""
    found = equal_rows((series,) if outside is None else (series, outside), operation)
    check_columns(outside, f"{operation}: outside")
    for name, array, most in zip(("series", "outside"), found, (1, 2)):
        if array.ndim > most:
            raise ValueError(f"{operation}: {name} has shape {array.shape}. Pass series (T,) and outside (T, columns)")
        check_finite(array, f"{operation}: {name}")
    return np.column_stack(found).astype(float)


def _lags(lags: int, outside_lags: int | None, table: np.ndarray, operation: str) -> tuple[int, int]:
    if table.shape[1] == 1 and outside_lags:
        raise ValueError(f"{operation}: outside_lags is {outside_lags}, but there is no outside series. Pass one")
    outside_lags = lags if outside_lags is None else outside_lags
    as_count(operation, "lags", lags)
    as_count(operation, "outside_lags", outside_lags, least=0)
    return lags, outside_lags if table.shape[1] > 1 else 0


def _windows(table: np.ndarray, lags: int, outside_lags: int) -> tuple[np.ndarray, np.ndarray]:
    reach = max(lags, outside_lags)
    if len(table) <= reach:
        raise ValueError(f"a series of {len(table)} rows is too short for {reach} lags. Use fewer lags")
    past = sliding_window_view(table[:-1], reach, axis=0).swapaxes(1, 2)
    outside = past[:, reach - outside_lags :, 1:].reshape(len(past), -1)
    return np.hstack([past[:, reach - lags :, 0], outside]), table[reach:, 0]


class NARX(nn.Module):
    """y(t) = network(y(t - lags) ... y(t - 1), u(t - outside_lags) ... u(t - 1)), on standardised values.

    Build it from the **training part** of the series: the means and spreads come from that alone, and are saved with
    the weights. Forecasts are in the series' own units.

    Args:
        hidden: The tanh units of the default network, which also has a linear path. With 0 the model is linear.
        network: Your own instead, from `(N, lags + outside_lags * columns)` to `(N, 1)`.

    >>> import tinygrad_de as td
    >>> series = np.sin(np.arange(100) / 3)
    >>> model = NARX(series[:70], lags=4)
    >>> history = td.fit(model, model.windows(series[:70]), td.nn.functional.mse_loss, epochs=2, progress=False)
    >>> model.one_step(series, start=70).shape, model.free_run(series[:70], steps=30).shape
    ((30,), (30,))
    """

    def __init__(
        self,
        series: Any,
        outside: Any = None,
        *,
        lags: int,
        outside_lags: int | None = None,
        hidden: int = 8,
        network: nn.Module | None = None,
    ) -> None:
        table = _table(series, outside, "NARX")
        as_count("NARX", "hidden", hidden, least=0)
        self.lags, self.outside_lags = _lags(lags, outside_lags, table, "NARX")
        self.reach = max(self.lags, self.outside_lags)
        # In float64, or a series such as 1e9 + noise would lose its digits. A constant column is only centred.
        self.mean = Tensor(table.mean(axis=0))
        self.spread = Tensor(np.where(np.ptp(table, axis=0) > 0, table.std(axis=0), 1.0))
        features = self.lags + self.outside_lags * (table.shape[1] - 1)
        self.network = _LinearPlusTanh(features, hidden) if network is None else network

    def forward(self, windows: Tensor) -> Tensor:
        """Standardised windows `(N, features)` to standardised predictions `(N,)`."""
        predictions: Tensor = self.network(windows)
        return predictions.reshape(windows.shape[:1])

    def windows(self, series: Any, outside: Any = None, *, start: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Standardised `(x, y)` for `td.fit`, with targets from row `start` on: by default, the first possible."""
        start = self.reach if start is None else start
        table = self._standardised(series, outside)
        if not self.reach <= start < len(table):
            raise ValueError(
                f"NARX: cannot predict from row {start} of {len(table)}. Leave {self.reach} rows before it for the "
                "lags, and at least one from it on"
            )
        return _windows(table[start - self.reach :], self.lags, self.outside_lags)

    def one_step(self, series: Any, outside: Any = None, *, start: int | None = None) -> np.ndarray:
        """Forecast each of `series[start:]` from the true values before it."""
        with no_grad(), in_mode(self, training=False):
            return self._in_units(self(to_model(self, self.windows(series, outside, start=start)[0])))

    def free_run(self, past: Any, outside: Any = None, *, steps: int) -> np.ndarray:
        """Forecast the `steps` values after `past`, each from the forecasts before it.

        `outside` starts where `past` does, and goes on through the forecast: it has `len(past) + steps` rows.
        """
        as_count("NARX.free_run", "steps", steps)
        known = _table(past, None, "NARX.free_run")[:, 0]
        if outside is not None and len(to_array(outside)) != len(known) + steps:
            raise ValueError(
                f"NARX.free_run: outside has {len(outside)} rows. It needs {len(known) + steps}: "
                f"{len(known)} beside the past, and {steps} beside the forecast"
            )
        windows = to_model(self, self.windows(np.pad(known, (0, steps)), outside, start=len(known))[0])
        with no_grad(), in_mode(self, training=False):
            return self._in_units(scan(feed_back(self.step), windows[0, : self.lags], windows[:, self.lags :])[1])

    def step(self, past: Tensor, outside: Tensor) -> Tensor:
        """One standardised prediction from the two parts of a window, as `dynamic_backpropagation` needs it."""
        prediction: Tensor = self(concatenate([past, outside])[None])
        return prediction[0]

    def _standardised(self, series: Any, outside: Any) -> np.ndarray:
        table = _table(series, outside, "NARX")
        if table.shape[1] != len(self.mean):
            raise ValueError(
                f"NARX: got {table.shape[1] - 1} outside series, but the model was built with {len(self.mean) - 1}. "
                "Pass the same columns"
            )
        standardised: np.ndarray = (table - self.mean.numpy()) / self.spread.numpy()
        return standardised

    def _in_units(self, predictions: Tensor) -> np.ndarray:
        return np.asarray(predictions.numpy().astype(float) * self.spread.numpy()[0] + self.mean.numpy()[0])


class _LinearPlusTanh(nn.Module):
    """Tanh units flatten outside the training range, so a linear path beside them carries the trend."""

    def __init__(self, features: int, hidden: int) -> None:
        self.linear = nn.Linear(features, 1)
        self.curved = nn.Sequential(nn.Linear(features, hidden), nn.Tanh(), nn.Linear(hidden, 1)) if hidden else None

    def forward(self, x: Tensor) -> Any:
        return self.linear(x) if self.curved is None else self.linear(x) + self.curved(x)
