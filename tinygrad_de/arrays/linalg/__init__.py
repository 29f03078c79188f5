"""`td.linalg`: norms and dense linear algebra. Matrices are the last two axes, and any axes before them are a batch."""

from numpy.linalg import LinAlgError

from tinygrad_de.arrays.arranging import cross
from tinygrad_de.arrays.linalg.decompositions import eigh, eigvalsh, lstsq, matrix_rank, pinv, qr, svd, svdvals
from tinygrad_de.arrays.linalg.norms import cond, matrix_norm, norm, vector_norm
from tinygrad_de.arrays.linalg.solving import (
    cho_factor,
    cho_solve,
    cholesky,
    det,
    inv,
    matrix_power,
    slogdet,
    solve,
    solve_triangular,
)

__all__ = [
    "LinAlgError", "cho_factor", "cho_solve", "cholesky", "cond", "cross", "det", "eigh", "eigvalsh", "inv", "lstsq",
    "matrix_norm", "matrix_power", "matrix_rank", "norm", "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd",
    "svdvals", "vector_norm",
]  # fmt: skip
