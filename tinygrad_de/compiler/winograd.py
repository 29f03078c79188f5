"""The matrices of Winograd's F(4, 3): four outputs of a filter with three taps, from six products.

    outputs = FROM_TILES ((OF_TAPS taps) * (OF_DATA data))

It is the transpose of multiplying two polynomials by their values at six points. These points lose fewer digits than
the usual 0, ±1, ±2 and infinity. Points come in pairs ±p, so sums and differences save half of the work.
"""

import numpy as np

from tinygrad_de.compiler.mixing import Factors, transposed

TILE, TAPS, SPAN = 4, 3, 6
_POINTS = np.array([0.625, -0.625, 1.5, -1.5, 0])


def _values_of_polynomial(terms: int) -> np.ndarray:
    """At each point, and at infinity, where only the highest coefficient counts."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _in_two_steps(matrix: np.ndarray) -> Factors:
    """The even and the odd part for each pair of points, and then their sum and difference."""
    butterfly = np.eye(SPAN)
    butterfly[:4, :4] = np.kron(np.eye(2), [[1, 1], [1, -1]])
    parts = np.linalg.solve(butterfly, matrix).round(14)
    return tuple(tuple(map(tuple, factor.tolist())) for factor in (parts, butterfly))


_INTERPOLATION = np.linalg.inv(_values_of_polynomial(SPAN)).T
# The few taps take each row's scale, which leaves the data with coefficients that floats hold exactly.
_SCALES = np.array([row[np.abs(row) > 1e-9][-1] for row in _INTERPOLATION])[:, None]

OF_DATA = _in_two_steps(_INTERPOLATION / _SCALES)
OF_TAPS = _in_two_steps(_values_of_polynomial(TAPS) * _SCALES)
FROM_TILES = transposed(_in_two_steps(_values_of_polynomial(TILE)))
