"""NumPy's dtypes and constants, so that a model needs no second import."""

from numpy import (
    bool_,
    e,
    finfo,
    float32,
    float64,
    iinfo,
    inf,
    int8,
    int16,
    int32,
    int64,
    nan,
    newaxis,
    pi,
    uint8,
    uint32,
    uint64,
)

__all__ = [
    "bool_", "e", "finfo", "float32", "float64", "iinfo", "inf", "int8", "int16", "int32", "int64", "nan", "newaxis",
    "pi", "uint8", "uint32", "uint64",
]  # fmt: skip
