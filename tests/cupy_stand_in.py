"""A strict stand-in for CuPy 14.2 that computes with NumPy, for testing the "cuda" device without a GPU.

It refuses what CuPy refuses, and is wrong where CuPy is wrong: bad indices wrap around, an assignment to repeated
indices keeps the first value, floats are divided by floor(x / y), `maximum.at` works in float32 and skips NaN, and
linear algebra that fails raises only under `cupyx.errstate`. `CALLS` lists each use, so that a test can hold them
against the real package. CUDA source runs on the CPU, through `cuda_host.harness`.
"""

import contextlib
import sys
import threading
import types

import numpy as np

from tests.cuda_host import harness

CALLS = set()
"""(dotted name, number of positional arguments, keywords) of everything that was called."""

MISSING = {"errstate", "seterr", "vecdot", "matvec", "unstack", "insert", "block", "einsum_path"}
MISSING_ON_ARRAYS = {"setflags", "tobytes", "ctypes"}
REFUSED_KEYWORDS = {"where", "initial", "correction", "stable", "subok", "writeable"}
TAKE_HOST_DATA = {"asarray", "array", "result_type", "can_cast"}
ATOMIC_DTYPES = {"float32", "float64", "int32", "uint32", "int64", "uint64"}
_current = threading.local()


class Device:
    def __init__(self, index=None):
        self.id = getattr(_current, "id", 0) if index is None else index

    def __enter__(self):
        self._outer, _current.id = Device().id, self.id
        return self

    def __exit__(self, *error):
        _current.id = self._outer

    def synchronize(self):
        pass


def _to_host(value, name):
    if isinstance(value, ndarray):
        if value.device.id != Device().id:
            raise ValueError(f"{name}: the array is on device {value.device.id}, the current one is {Device().id}")
        return value._host
    if isinstance(value, np.ndarray) and name not in TAKE_HOST_DATA:
        raise TypeError(f"{name}: Unsupported type <class 'numpy.ndarray'>")
    return type(value)(_to_host(item, name) for item in value) if type(value) in (list, tuple) else value


def _to_device(value):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray.holding(np.asarray(value))
    return tuple(map(_to_device, value)) if isinstance(value, tuple) else value


def _call(name, function, arguments, keywords):
    CALLS.add((name, len(arguments), tuple(sorted(keywords))))
    if REFUSED_KEYWORDS & set(keywords) or (name.endswith("take") and "mode" in keywords):
        raise TypeError(f"{name}: Wrong arguments {sorted(keywords)}")
    arguments = _to_host(arguments, name)
    with np.errstate(all="ignore"):
        result = function(*arguments, **{key: _to_host(value, name) for key, value in keywords.items()})
    return _to_device(np.array(result) if name == "asarray" else result)


def _wrapped_around(array, key):
    parts = list(key) if isinstance(key, tuple) else [key]
    for axis, part in enumerate(parts):
        if part is None or part is ...:
            break
        if isinstance(part, np.ndarray) and part.dtype.kind in "iu" and array.shape[axis]:
            parts[axis] = part % array.shape[axis]
    return tuple(parts)


def _assign(array, key, value):
    targets = np.arange(array.size).reshape(array.shape)[key] if any(isinstance(k, np.ndarray) for k in key) else None
    if targets is None:
        array[key] = value
    else:
        array.flat[targets.ravel()[::-1]] = np.broadcast_to(value, targets.shape).ravel()[::-1]


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype, memptr, strides):
        self._host, self.device = memptr.view(shape, dtype, strides), Device()

    @classmethod
    def holding(cls, host):
        array = object.__new__(cls)
        array._host, array.device = host, Device()
        return array

    @property
    def data(self):
        return harness.MemoryPointer(self._host)

    def __getattr__(self, name):
        if name.startswith("_") or name in MISSING_ON_ARRAYS:
            raise AttributeError(f"'ndarray' object has no attribute {name!r}")
        if name == "take":
            return lambda *args, **kwargs: _call("ndarray.take", _take, (self, *args), kwargs)
        member = getattr(self._host, name)
        if callable(member):
            return lambda *args, **kwargs: _call(f"ndarray.{name}", getattr(np.ndarray, name), (self, *args), kwargs)
        with self.device:
            return _to_device(member)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def get(self):
        return self._host.copy()

    def __dlpack__(self, **options):
        """CuPy would accept another current device, and order the consumer after that device's stream."""
        return _to_host(self, "__dlpack__").__dlpack__(**options)

    def __getitem__(self, key):
        return _call("ndarray.__getitem__", lambda x, k: x[_wrapped_around(x, k)], (self, key), {})

    def __setitem__(self, key, value):
        _call("ndarray.__setitem__", lambda x, k, v: _assign(x, _wrapped_around(x, k), v), (self, key, value), {})

    def __repr__(self):
        return f"stand_in({self._host!r})"


def _floor_divide(a, b):
    return np.floor(a / b) if np.result_type(a, b).kind == "f" else np.floor_divide(a, b)


def _remainder(a, b):
    return a - _floor_divide(a, b) * b if np.result_type(a, b).kind == "f" else np.remainder(a, b)


_OWN_UFUNCS = {"floor_divide": _floor_divide, "remainder": _remainder, "mod": _remainder}
_OWN_OPERATORS = {
    "__floordiv__": _floor_divide,
    "__rfloordiv__": lambda b, a: _floor_divide(a, b),
    "__mod__": _remainder,
    "__rmod__": lambda b, a: _remainder(a, b),
}


def _operator(name):
    def operator(self, *others):
        if others and getattr(others[0], "__array_ufunc__", 0) is None and not isinstance(others[0], ndarray):
            return NotImplemented
        return _call(f"ndarray.{name}", _OWN_OPERATORS.get(name) or getattr(np.ndarray, name), (self, *others), {})

    return operator


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    for _form in ("", "r", "i"):
        setattr(ndarray, f"__{_form}{_name}__", _operator(f"__{_form}{_name}__"))
for _name in "lt le gt ge eq ne neg pos abs invert".split():  # noqa: SIM905
    setattr(ndarray, f"__{_name}__", _operator(f"__{_name}__"))
for _kind in (bool, int, float, len):
    setattr(ndarray, f"__{_kind.__name__}__", lambda self, kind=_kind: kind(self._host))


def _take(array, indices, axis=None):
    return np.take(array, indices, axis, mode="wrap")


def _empty(shape, dtype=float):
    """Full of NaN or -1, so that a read of what was never written shows."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(1 if array.dtype == bool else 255)
    return array


class _Ufunc:
    def __init__(self, name):
        self._name, self._ufunc = name, getattr(np, name)

    def __call__(self, *arguments, **keywords):
        if "order" in keywords or any(type(argument) in (list, tuple) for argument in arguments):
            raise TypeError(f"{self._name}: Unsupported type or keyword")
        return _call(self._name, _OWN_UFUNCS.get(self._name, self._ufunc), arguments, keywords)

    def __getattr__(self, method):
        if method not in ("reduce", "accumulate") or self._name not in ("add", "multiply"):
            raise NotImplementedError(f"`cupy_{self._name}.{method}` is not supported yet")
        return lambda *args, **kwargs: _call(f"{self._name}.{method}", getattr(self._ufunc, method), args, kwargs)

    def at(self, array, index, values):
        if array.dtype.name not in ATOMIC_DTYPES:
            raise TypeError(f"cupy.{self._name}.at does not support dtype {array.dtype}")
        at = _maximum_at if self._name == "maximum" and array.dtype.kind == "f" else self._ufunc.at
        _call(f"{self._name}.at", lambda x, i, v: at(x, _wrapped_around(x, i), v), (array, index, values), {})


def _maximum_at(array, index, values):
    """CuPy's atomicMax calls fmaxf, for doubles too."""
    np.fmax.at(array, index, values)
    array[index] = array[index].astype(np.float32)


@contextlib.contextmanager
def _errstate(*, linalg):
    outer, _current.linalg = getattr(_current, "linalg", "ignore"), linalg
    try:
        yield
    finally:
        _current.linalg = outer


def _lenient(function):
    def lenient(*arrays, **keywords):
        try:
            return function(*arrays, **keywords)
        except np.linalg.LinAlgError:
            if getattr(_current, "linalg", "ignore") == "raise":
                raise
            # A Cholesky factorisation stops at the bad pivot, and leaves the rest of the matrix as it was.
            return np.tril(arrays[0]) if function is np.linalg.cholesky else np.full_like(arrays[-1], np.nan)

    return lenient


class _Namespace(types.ModuleType):
    def __init__(self, source, prefix):
        super().__init__(f"cupy.{prefix}".rstrip("."))
        self._source, self._prefix = source, prefix

    def __getattr__(self, name):
        if name.startswith("_") or name in MISSING:
            raise AttributeError(f"module 'cupy' has no attribute {name!r}")
        member = {"take": _take, "empty": _empty}.get(name) or getattr(self._source, name)
        if isinstance(member, types.ModuleType):
            return _Namespace(member, f"{self._prefix}{name}.")
        if isinstance(member, np.ufunc):
            return _Ufunc(name)
        if isinstance(member, type) or not callable(member):
            return member
        function = _lenient(member) if self._prefix == "linalg." else member
        return lambda *args, **kwargs: _call(self._prefix + name, function, args, kwargs)


@contextlib.contextmanager
def installed():
    """Be the `cupy` module of a machine with two GPUs, inside this block only."""
    from tinygrad_de.backends import LOADED

    module = _Namespace(np, "")
    module.ndarray, module.asnumpy, module.is_stand_in = ndarray, ndarray.get, True
    module.RawModule = harness.RawModule
    module.cuda = types.SimpleNamespace(
        Device=Device, is_available=lambda: True, runtime=types.SimpleNamespace(getDeviceCount=lambda: 2)
    )
    modules = {"cupy": module, "cupyx": types.SimpleNamespace(errstate=_errstate)}
    real, backends = {name: sys.modules[name] for name in modules if name in sys.modules}, dict(LOADED)
    sys.modules.update(modules)
    for device in set(LOADED) - {"cpu"}:
        del LOADED[device]
    try:
        yield module
    finally:
        LOADED.clear()
        LOADED.update(backends)
        for name in modules:
            del sys.modules[name]
        sys.modules.update(real)
