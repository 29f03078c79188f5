"""Singular values and pseudo-inverses of float32 matrices, from the eigenvalues of aᵀa in float64.

That takes a third to a half of the time of LAPACK's SVD. It squares the condition number, which float64's further
digits can absorb only up to a point. Beyond it these functions give None.
"""

from typing import Any

import numpy as np

_SHORTEST_SIDE, _WORST_CONDITION = 32, 1e4


def suits(xp: Any, a: Any) -> bool:
    return xp is np and a.size > 0 and min(a.shape[-2:]) >= _SHORTEST_SIDE


def _tall(a: np.ndarray) -> np.ndarray:
    return (a.mT if a.shape[-2] < a.shape[-1] else a).astype(np.float64, copy=False)


def _is_clear(squares: np.ndarray, cutoff: float = 0) -> bool:
    """Whether the least of the ascending squares of the singular values are far enough above rounding, and a cutoff."""
    return bool((squares[..., 0] > squares[..., -1] * max(1 / _WORST_CONDITION, 2 * cutoff) ** 2).all())


def svd(a: np.ndarray, full_matrices: bool, compute_uv: bool) -> Any:
    assert not full_matrices
    tall = _tall(a)
    squares, vectors = np.linalg.eigh(tall.mT @ tall) if compute_uv else (np.linalg.eigvalsh(tall.mT @ tall), None)
    if not _is_clear(squares):
        return None
    values = np.sqrt(squares[..., ::-1])
    if vectors is None:
        return values.astype(a.dtype)
    vectors = vectors[..., ::-1].copy()
    u, v = tall @ (vectors / values[..., None, :]), vectors
    parts = (u, values, v.mT) if tall.shape == a.shape else (v, values, u.mT)
    return tuple(part.astype(a.dtype) for part in parts)


def pinv(a: np.ndarray, rcond: float) -> Any:
    tall = _tall(a)
    squares = tall.mT @ tall
    try:
        inverse = np.linalg.inv(squares)
    except np.linalg.LinAlgError:
        return None
    # The two norms bound the eigenvalues, which mostly saves finding them.
    bounds = np.stack([1 / np.linalg.matrix_norm(inverse), np.linalg.matrix_norm(squares)], -1)
    if not (_is_clear(bounds, rcond) or _is_clear(np.linalg.eigvalsh(squares), rcond)):
        return None
    inverse = inverse @ tall.mT
    return (inverse if tall.shape == a.shape else inverse.mT).astype(a.dtype, copy=False)
