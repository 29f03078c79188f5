"""Modules: plain objects whose parameters, buffers and sub-modules are found by walking their attributes."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tinygrad_de.arrays.gradients import gradient_cell
from tinygrad_de.arrays.spellings import Missing
from tinygrad_de.backends import get_backend, move
from tinygrad_de.engine.dtypes import as_dtype
from tinygrad_de.engine.graph import Leaf
from tinygrad_de.engine.modes import call_in_scope, current_mode
from tinygrad_de.engine.tensor import Tensor, TensorLike, as_tensor, wrap
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.nn.backward_hooks import with_backward_hooks
from tinygrad_de.ops import Spec
from tinygrad_de.programs.trees import MAX_DEPTH
from tinygrad_de.watching import holds, sift

__all__ = ["Module", "Parameter"]


class Parameter(Tensor):
    """A tensor that a module trains. Give two layers the same Parameter to tie them.

    >>> Parameter([1.0, 2.0])
    Parameter([1., 2.], requires_grad=True)
    """

    __slots__ = ()

    def __init__(self, data: TensorLike, requires_grad: bool = True, **options: Any) -> None:
        super().__init__(data, requires_grad=requires_grad, **options)
        self._own_node()


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict(strict=False)` left out."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Hook:
    """A registered hook. `remove()` takes it off its module, as does leaving a `with` block."""

    def __init__(self, module: Module, function: Callable[..., Any], when: str) -> None:
        if not callable(function):
            raise TypeError(f"a hook must be a function, got {type(function).__name__}")
        self.module, self.function, self.when = module, function, when
        module._hooks = (*module._hooks, self)

    def remove(self) -> None:
        self.module._hooks = tuple(hook for hook in self.module._hooks if hook is not self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Module:
    """The base of layers and networks: set attributes in `__init__`, and define `forward`.

    Attributes may be Parameters, other Tensors (buffers: saved and moved, but not trained) and Modules, also inside
    lists, tuples and dicts.

    >>> from tinygrad_de import nn
    >>> class Stack(nn.Module):
    ...     def __init__(self):
    ...         self.layers = [nn.Linear(3, 3, bias=False) for _ in range(2)]
    ...     def forward(self, x):
    ...         return self.layers[1](self.layers[0](x))
    >>> list(Stack().state_dict())
    ['layers.0.weight', 'layers.1.weight']
    """

    # Defaults live on the class, so `super().__init__()` is optional and `jit` has fewer attributes to watch.
    training: bool = True
    _hooks: tuple[Hook, ...] = ()
    _unsaved: frozenset[str] = frozenset()

    def __new__(cls, *_: Any, **__: Any) -> Self:
        module = super().__new__(cls)
        vars(module)["_hooks"] = ()  # Every call looks at it, and finds it sooner here than on the class.
        return module

    def _forward_is_missing(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} cannot be called: it defines no forward method")

    forward: Callable[..., Any] = _forward_is_missing

    cpu = cuda = double = Missing('a Module is moved or converted by .to("cpu"), .to("cuda") or .to("float64")')

    def __setattr__(self, name: str, value: Any) -> None:
        is_fixed = isinstance(value, Tensor | np.ndarray) and not getattr(value, "requires_grad", False)
        is_checked = is_fixed and not isinstance(value, Parameter) and current_mode().trace is None
        if is_checked and isinstance(vars(self).get(name), Parameter):
            raise TypeError(
                f"{type(self).__name__}.{name} is a Parameter, and a plain {type(value).__name__} in its place would "
                f"not be trained. Write .{name}.assign(values), or .{name} = nn.Parameter(values)"
            )
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_in_scope("module", self, self._forward_with_hooks if self._hooks else self.forward, args, kwargs)

    def _forward_with_hooks(self, *args: Any, **kwargs: Any) -> Any:
        hooks = self._hooks
        for hook in hooks:
            if hook.when == "before" and (changed := hook.function(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        backward = [hook.function for hook in hooks if hook.when == "backward"]
        output = with_backward_hooks(self, backward, args, kwargs) if backward else self.forward(*args, **kwargs)
        for hook in hooks:
            if hook.when == "after" and (changed := hook.function(self, args, output)) is not None:
                output = changed
        return output

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> Hook:
        """Call `hook(module, args)` before each forward. A result other than None replaces the arguments."""
        return Hook(self, hook, "before")

    def register_forward_hook(self, hook: Callable[..., Any]) -> Hook:
        """Call `hook(module, args, output)` after each forward. A result other than None replaces the output."""
        return Hook(self, hook, "after")

    def register_full_backward_hook(self, hook: Callable[..., Any]) -> Hook:
        """Call `hook(module, grad_input, grad_output)` in each backward pass, with a tuple for each side.

        They hold None for what has no gradient. A result other than None replaces `grad_input`.
        """
        return Hook(self, hook, "backward")

    def register_buffer(self, name: str, tensor: TensorLike | None, persistent: bool = True) -> None:
        """Set a Tensor attribute. Unless `persistent`, it stays out of `state_dict`."""
        setattr(self, name, None if tensor is None else as_tensor(tensor))
        if not persistent or name in self._unsaved:
            self._unsaved = self._unsaved - {name} if persistent else self._unsaved | {name}

    def register_parameter(self, name: str, parameter: Parameter | None) -> None:
        """The same as setting the attribute."""
        setattr(self, name, parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """The same as setting the attribute."""
        setattr(self, name, module)

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        attributes = sift(self, _HOLDS[kind])
        return [(name, member) for name, member in _find(attributes, "", ()) if isinstance(member, kind)]

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        """This module and all below it, parents first, with their dotted names."""
        seen: set[int] = set()
        waiting: list[tuple[str, Module, tuple[int, ...]]] = [(prefix, self, ())]
        while waiting:
            path, module, above = waiting.pop()
            if id(module) in (seen if remove_duplicate else above):
                continue
            if len(above) > MAX_DEPTH:
                raise ValueError(f"modules are nested more than {MAX_DEPTH} deep. Put them in one Sequential")
            seen.add(id(module))
            yield path, module
            above += (id(module),)
            waiting += [(_join(path, name), child, above) for name, child in reversed(module._members(Module))]

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _unique(iter(self._members(Module)))

    def _named_tensors(
        self, prefix: str = "", recurse: bool = True, once: bool = True, kind: type = Tensor
    ) -> Iterator[tuple[str, Any]]:
        for path, module in self.named_modules(prefix, once) if recurse else [(prefix, self)]:
            for name in ("weight", "bias"):
                if _is_computed(vars(module).get(name)):
                    raise ValueError(
                        f"{_join(path, name)} was computed once from another tensor, and would not follow its updates. "
                        "Compute it in forward. To tie transposed weights, give nn.LinearTranspose the same Parameter"
                    )
            for name, tensor in sorted(module._members(kind), key=lambda pair: not isinstance(pair[1], Parameter)):
                if not _is_computed(tensor):
                    yield _join(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Every parameter with its dotted name, frozen ones too. A tied parameter comes once."""
        found = self._named_tensors(prefix, recurse, remove_duplicate, Parameter)
        return _unique(found) if remove_duplicate else found

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Every Tensor attribute that is neither a Parameter nor part of a graph."""
        return _unique(pair for pair in self._named_tensors(prefix, recurse) if not isinstance(pair[1], Parameter))

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def state_dict(self, *, keep_vars: bool = False) -> dict[str, Tensor]:
        """Parameters and buffers by name, a tied one under each of its names.

        The values are snapshots that later training leaves alone, as `detach()` gives. With `keep_vars` they are the
        tensors themselves.
        """
        state = {}
        for path, module in self.named_modules(remove_duplicate=False):
            for name, tensor in module._named_tensors(recurse=False):
                if name not in module._unsaved:
                    state[_join(path, name)] = tensor
        return state if keep_vars else {key: x.detach() for key, x in state.items()}

    def load_state_dict(self, state_dict: Mapping[str, TensorLike], strict: bool = True) -> IncompatibleKeys:
        """Copy values into the existing tensors, so ties and optimizers hold. After an error nothing has changed."""
        if not hasattr(state_dict, "keys"):
            raise TypeError(
                f"load_state_dict: got a {type(state_dict).__name__}, not a dict of tensors. "
                "Pass other.state_dict(), or read a file with td.load(path, model=model)"
            )
        own = self.state_dict(keep_vars=True)
        keys = IncompatibleKeys([key for key in own if key not in state_dict], [k for k in state_dict if k not in own])
        problems = [f"{kind} keys {names}" for kind, names in zip(("missing", "unexpected"), keys) if names and strict]
        updates: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in own.items():
            if name not in state_dict:
                continue
            value = Tensor(state_dict[name], dtype=tensor.dtype, device=tensor.device)
            first, earlier = updates.setdefault(id(tensor), (name, value))
            if value.shape != tensor.shape:
                problems.append(f"{name} has shape {value.shape}, but the module's has shape {tensor.shape}")
            elif first != name and not np.array_equal(earlier.numpy(), value.numpy(), equal_nan=True):
                problems.append(f"{first} and {name} are tied in the module, but the values given for them differ")
        if problems:
            raise ValueError(f"load_state_dict: the state does not fit {type(self).__name__}: {'; '.join(problems)}")
        for name, value in updates.values():
            own[name]._origin = None  # A buffer may be a view, and the tensor that it came from has its own entry.
            own[name].assign(value)
        return keys

    def train(self, mode: bool = True) -> Self:
        """Switch dropout and batch normalisation to training, here and below."""
        for module in self.modules():
            module.training = bool(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze every parameter (False) or thaw it (True), for the forward passes to come. Gradients stay."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def apply(self, function: Callable[[Module], Any]) -> Self:
        """Call `function` on every module, children before their parent."""
        done: set[int] = set()

        def visit(module: Module) -> None:
            if id(module) not in done:
                done.add(id(module))
                for child in module.children():
                    visit(child)
                function(module)

        visit(self)
        return self

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move to a device, or convert the floating tensors to a dtype: `to("cuda")`, `to("float64")`, or both.

        The tensors change in place, gradients included, so ties and optimizers hold.
        """
        if dtype is None and (not isinstance(device, str) or device in np.sctypeDict):
            device, dtype = None, device
        if (trace := current_mode().trace) is not None:
            raise TraceError(f"Module.to: move the module before calling {trace.purpose}")
        if device is not None:
            get_backend(device)
        if dtype is not None and (dtype := as_dtype(dtype, "Module.to")).kind != "f":
            raise TypeError(f"Module.to: parameters cannot have dtype {dtype}. Use float32 or float64")
        tensors = [tensor for _, tensor in _unique(self._named_tensors())]
        cells: list[Any] = [*tensors, *(gradient_cell(x) for x in tensors if x.grad is not None)]
        # Convert everything first: running out of device memory must not leave half a module behind.
        values = [cell._value if device is None else move(cell._value, device) for cell in cells]
        if dtype is not None:
            values = [wrap(value).astype(dtype)._value if value.dtype.kind == "f" else value for value in values]
        for cell, value in zip(cells, values):
            cell._value = value
        for tensor in tensors:
            tensor._origin = None  # It is no longer part of the tensor that it may have been taken from.
            for leaf in filter(None, (tensor._node, gradient_cell(tensor))):
                leaf.output = Spec(tensor.shape, tensor.dtype)
        return self

    def extra_repr(self) -> str:
        """The settings that `repr` shows: by default, every public attribute that is a number, a word or None."""
        shown = [(name, value) for name, value in vars(self).items() if name[:1] != "_" and name != "training"]
        return ", ".join(f"{name}={value!r}" for name, value in shown if _is_setting(value))

    def __repr__(self) -> str:
        return self._outline(())

    def _outline(self, above: tuple[int, ...]) -> str:
        if id(self) in above or len(above) > MAX_DEPTH:
            return f"{type(self).__name__}(...)"
        children = [f"({name}): {child._outline((*above, id(self)))}" for name, child in self._members(Module)]
        body = "\n".join(filter(None, [self.extra_repr(), *children]))
        if children:
            body = "\n  " + body.replace("\n", "\n  ") + "\n"
        return f"{type(self).__name__}({body})"


def _is_computed(value: object) -> bool:
    if not isinstance(value, Tensor) or isinstance(value, Parameter):
        return False
    return value._node is not None and type(value._node) is not Leaf


_HOLDS: dict[type, Callable[[Any], bool]] = {
    kind: functools.partial(holds, kind) for kind in (Module, Parameter, Tensor)
}


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return len(value) <= 8 and all(map(_is_setting, value))
    return value is None or isinstance(value, int | float) or (isinstance(value, str) and len(value) <= 40)


def _join(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def _unique(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen: dict[int, object] = {}
    for name, member in pairs:
        if id(member) not in seen:
            seen[id(member)] = member
            yield name, member


def _find(container: Any, path: str, above: tuple[int, ...]) -> Iterator[tuple[str, Tensor | Module]]:
    """The tensors and modules in a container, and in the containers that it holds."""
    if len(above) > MAX_DEPTH:
        raise ValueError(f"a module's containers are nested more than {MAX_DEPTH} deep. Flatten them")
    above += (id(container),)
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(item, (Tensor, Module)):
            yield _join(path, key), item
        elif isinstance(item, (list, tuple, dict, deque)) and id(item) not in above:
            yield from _find(item, _join(path, key), above)
        elif isinstance(item, (set, frozenset)) and any(isinstance(x, (Parameter, Module)) for x in item):
            raise TypeError(f"{_join(path, key)} is a set, whose layers have no order and so no names. Use a list")
