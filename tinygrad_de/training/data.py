"""Arrays and tables of examples, checked before anything is learned from them."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from tinygrad_de.engine.tensor import Tensor


def is_table(data: Any) -> bool:
    """Whether it is a pandas DataFrame or Series."""
    return hasattr(data, "iloc")


def to_array(data: Any) -> np.ndarray:
    """Columns of floats, bools and nullable numbers get one dtype, with NaN for a gap."""
    if isinstance(data, Tensor):
        return data.numpy()
    if not is_table(data):
        return np.asarray(data)
    if data.ndim == 2:
        columns = [to_array(column) for _, column in data.items()]
        numeric = columns and all(column.dtype.kind in "biuf" for column in columns)
        return np.stack(columns, axis=1) if numeric else np.asarray(data)
    if data.dtype == object:
        data = data.convert_dtypes()
    if data.dtype.kind in "biuf" and data.hasnans:
        return np.asarray(data.to_numpy(float, na_value=np.nan))
    return np.asarray(data)


def check_columns(data: Any, what: str) -> None:
    """Name the column of a table that does not hold finite numbers."""
    if is_table(data):
        for name, column in data.items() if data.ndim == 2 else [(data.name, data)]:
            check_finite(to_array(column), f"{what}, column {name!r},")


def equal_rows(arrays: Sequence[Any], operation: str) -> list[np.ndarray]:
    """A tuple of array-likes as NumPy arrays, which must have the same number of rows, and not none."""
    if not isinstance(arrays, tuple | list) or not arrays:
        raise TypeError(f"{operation}: expected a tuple of arrays such as (x, y), got {arrays!r:.60}")
    try:
        found = [to_array(array) for array in arrays]
    except ValueError as error:
        raise ValueError(
            f"{operation}: expected whole arrays such as (x, y), with rows of one shape ({error}). "
            "Stack a list of examples first, and pad sequences to one length"
        ) from None
    shapes = " and ".join(str(array.shape) for array in found)
    if any(array.ndim == 0 for array in found) or len({len(array) for array in found}) > 1:
        raise ValueError(f"{operation}: shapes {shapes} differ in length. Give each array one row for each example")
    if not len(found[0]):
        raise ValueError(f"{operation}: shapes {shapes} hold no example")
    indices = [array.index for array in arrays if is_table(array)]
    for index in indices[1:]:
        if not index.equals(indices[0]) and index.is_unique and index.isin(indices[0]).all():
            raise ValueError(
                f"{operation}: two tables have the same index in different orders. To pair rows by index, pass "
                "y.loc[x.index]. To pair them by position, pass y.to_numpy()"
            )
    return found


def check_finite(array: np.ndarray, what: str) -> None:
    """Refuse anything but finite numbers. `what` names the operation and the array."""
    if array.dtype.kind not in "biuf":
        example = next((item for item in array.flat if not isinstance(item, Real)), array.dtype)
        raise TypeError(
            f"{what} holds values such as {example!s:.40}, not numbers. Leave it out or convert it: "
            "pandas.get_dummies does so for inputs, and classes are numbered from 0"
        )
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        array = np.atleast_1d(array)
        rows = np.flatnonzero(~np.isfinite(array.reshape(len(array), -1)).all(axis=1))
        raise ValueError(
            f"{what} has NaN or infinity in {len(rows)} of {len(array)} rows, first in row {rows[0]}. "
            "Drop those rows or fill them in"
        )
