"""A tensor's gradient: reading it, setting it, and looking at it on its way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from tinygrad_de.arrays.assignment import conformed
from tinygrad_de.cpython import resumed
from tinygrad_de.engine.autodiff import accumulate
from tinygrad_de.engine.graph import Leaf, Node
from tinygrad_de.engine.modes import current_mode, user_site
from tinygrad_de.engine.tensor import Tensor, TensorLike, node_of, read, wrap, write
from tinygrad_de.engine.tracing import TraceError
from tinygrad_de.ops import Spec
from tinygrad_de.writes.parts import DETACHED
from tinygrad_de.writes.ties import cut_views, history_of, tied


class _Retained:
    """The hook by which a result keeps its gradient."""

    def __init__(self, x: Tensor) -> None:
        self.leaf = Leaf(Spec(x.shape, x.dtype), tracked=True)

    def __call__(self, grad: Tensor) -> Tensor:
        accumulate({self.leaf: grad})
        return grad


def gradient_cell(x: Tensor) -> Leaf | None:
    """The leaf that holds a tensor's gradient, if it can have one."""
    node = node_of(x)
    if type(node) is Leaf:
        return node.thawed or node
    return None if node is None else next((hook.leaf for hook in node.hooks if type(hook) is _Retained), None)


def get_grad(x: Tensor) -> Tensor | None:
    """The gradient that `backward` has accumulated, or None. A result keeps one only after `retain_grad()`."""
    leaf = gradient_cell(x)
    value = None if leaf is None else read(leaf)
    return None if value is None else tied(wrap(value), leaf, DETACHED)


def set_grad(x: Tensor, gradient: TensorLike | None) -> None:
    node = x._node
    if gradient is None and type(node) is Leaf and node.tracked and node._history is None and current_mode().plain:
        node._value = None  # The usual case of what follows, in a fifth of the time.
        return
    leaf = gradient_cell(x)
    if leaf is None:
        if gradient is not None:
            raise ValueError("grad: only a tensor made with requires_grad=True can hold a gradient")
        return
    value = None if gradient is None else read(conformed(x, gradient, "grad"))
    if value is None or getattr(gradient, "_origin", None) is None or gradient._origin.source is not leaf:  # type: ignore[union-attr]
        cut_views(leaf)
    write(leaf, value)


def assign_grad(x: Tensor, gradient: Tensor) -> None:
    """`x.grad.assign(gradient)`, which takes far longer."""
    leaf = x._node
    if type(leaf) is Leaf and leaf.tracked and current_mode().plain and history_of(leaf) is None:
        leaf._value = conformed(x, gradient, "grad")._value  # No view of it is alive, so none must be kept in step.
    else:
        x.grad.assign(gradient)


class GradientHook:
    """A registered hook. `remove()` takes it off its tensor, as does leaving a `with` block."""

    def __init__(self, node: Node, function: Callable[[Tensor], TensorLike | None]) -> None:
        self.node, self.function = node, function

    def __call__(self, grad: Tensor) -> Tensor:
        changed = resumed(self.function, grad)
        if changed is None:
            return grad
        if not isinstance(changed, Tensor) or changed.shape != grad.shape:
            got = f"shape {changed.shape}" if isinstance(changed, Tensor) else f"a {type(changed).__name__}"
            raise ValueError(f"register_hook: the hook returned {got}. Return None or a tensor of shape {grad.shape}")
        return changed.astype(grad.dtype)

    def remove(self) -> None:
        _set_hooks(self.node, tuple([hook for hook in self.node.hooks if hook is not self]), "remove")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _tracked_node(x: Tensor, operation: str) -> Node:
    node = node_of(x)
    if node is None or not node.tracked:
        raise RuntimeError(f"{operation}: this tensor requires no gradient. Compute it from one that does")
    return node


def _set_hooks(node: Node, hooks: tuple[Any, ...], operation: str) -> None:
    trace = current_mode().trace
    if trace is not None:
        if node.order < trace.start:
            raise TraceError(
                f"{user_site()}: {operation}: the tensor comes from outside {trace.purpose}. Do this before the call"
            )
        trace.hooked.append(node)
    node.hooks = hooks


def register_hook(self: Tensor, hook: Callable[[Tensor], TensorLike | None]) -> GradientHook:
    """Call `hook(grad)` whenever this tensor's gradient is complete. A result other than None replaces the gradient.

    >>> x = Tensor([1.0, 2.0], requires_grad=True)
    >>> with x.register_hook(lambda grad: grad.clip(-3, 3)):
    ...     (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 3.])
    """
    if not callable(hook):
        raise TypeError(f"register_hook: a hook must be a function, got {type(hook).__name__}")
    node = _tracked_node(self, "register_hook")
    handle = GradientHook(node, hook)
    # A retained gradient is the one after all hooks.
    _set_hooks(node, tuple(sorted((*node.hooks, handle), key=lambda x: type(x) is _Retained)), "register_hook")
    return handle


def retain_grad(self: Tensor) -> None:
    """Let this result keep its gradient in `.grad`, as a leaf does.

    >>> y = Tensor([1.0, 2.0], requires_grad=True) * 3
    >>> y.retain_grad()
    >>> (y * y).sum().backward()
    >>> y.grad
    Tensor([ 6., 12.])
    """
    node = _tracked_node(self, "retain_grad")
    if gradient_cell(self) is None:
        _set_hooks(node, (*node.hooks, _Retained(self)), "retain_grad")
