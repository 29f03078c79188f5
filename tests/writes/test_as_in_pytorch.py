"""Writes that training scripts make, each run in PyTorch, eagerly and under `jit`.

A script sees a matrix `x`, a vector `v`, a parameter `p` with a gradient, a layer `m`, and integer tensors `i` and
`rows`. All of them are compared afterwards, with their gradients and with `out` if the script sets it.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tinygrad_de as td

SCRIPTS = {
    # Writes that are easily lost
    "halving a detached gradient": "g = p.grad.detach(); g *= 0.5",
    "data kept in a dict": "d = {'w': p.data}; d['w'] -= 1",
    "rows kept in a list": "kept = [x[0], x[1]]; kept[0] += 1",
    "an element of a detached buffer": "v.detach()[0] = 7",
    "chained indices": "x[0][1] = 5",
    "a row of data": "p.data[0] = 0",
    "initialising a row": "nn.init.zeros_(m.weight.data[0])",
    "normalising rows in a loop": "for row in x: row /= row.sum()",
    # Parameters
    "a manual step": "p.data -= 0.1 * p.grad",
    "a manual step without gradients": "with T.no_grad(): p -= 0.1 * p.grad",
    "a forget gate's bias": "m.bias.data[1:3] = 1",
    "initialising a block": "nn.init.constant_(m.weight[:2], 3.0)",
    "initialising each gate": "for k in range(2): nn.init.constant_(m.weight.data[2 * k : 2 * k + 2], k)",
    "a padding row": "with T.no_grad(): m.weight[0] = 0",
    "pruning by a mask": "p.data[p.data.abs() < 0.5] = 0",
    "pruning by a product": "p.data *= p.data > 0",
    "a transposed checkpoint": "with T.no_grad(): m.weight.T[:] = x",
    "a Polyak average": "for q in m.parameters(): d = q.data; d *= 0.9; d += 0.1",
    "an average through the state dict": "for value in m.state_dict().values(): value *= 0.5",
    "an entry of the state dict": "m.state_dict()['bias'][0] = 2",
    "a flat view of a parameter": "flat = p.data.reshape(-1); flat[5] += 0.1; flat[5] -= 0.2",
    "a finite difference": "with T.no_grad(): p.reshape(-1)[i] += 0.5",
    "a zero diagonal": "p.data.diagonal()[:] = 0",
    "a ridge": "d = x[:, :3].diagonal(); d += 0.1",
    "max-norm rows": "for row in p.data: row /= row.abs().max()",
    "replacing the data": "p.data = x * 2",
    # Gradients
    "masking a gradient": "p.grad[0] = 0",
    "masking part of a gradient's row": "p.grad[1:][0][2:] = 0",
    "scaling a gradient's data": "p.grad.data /= 4",
    "gradients in a list": "for g in [p.grad]: g += 0.5",
    "weight decay by hand": "p.grad += 0.1 * p.data",
    "a frozen column": "p.grad.T[1] = 0",
    "a gradient that was cleared": "out = p.grad; p.grad = None; (p * 3).sum().backward(); out *= 2",
    "a gradient after clipping": "nn.utils.clip_grad_value_([p], 0.3); g = p.grad; g *= 2",
    # Buffers
    "a replay buffer": "x[i] = v",
    "a batch into a replay buffer": "x[rows] = T.stack([v, -v])",
    "a queue at a pointer": "x[:, i : i + 2] = 9",
    "a cache at a position": "x[:, i] = v[:3]",
    "a row by a tensor, then an element": "x[i][2] = 5",
    "a row by a tensor, in a variable": "row = x[i]; row *= 2",
    "a window by a tensor, then an element": "v[i : i + 2][1] = 5",
    "a one-hot target": "out = T.zeros((2, 4)); out[T.arange(2), rows] = 1",
    "a confusion matrix": "x[rows, rows] += 1",
    "cutout": "patch = x[1:, 1:3]; patch *= 0",
    "each channel's mean": "for column in x.T: column -= 0.5",
    "each element": "for element in v: element += 1",
    "a positional table": "x[:, 0::2] = T.sin(v[:2]); x[:, 1::2] = T.cos(v[:2])",
    "unpacked rows": "a, b, c = x; b += a; c -= b",
    "a new axis": "v[None][0, 1] = 3",
    "a squeezed column": "x[:, 1:2].squeeze(1)[0] = 3",
    "swapped axes": "x.swapaxes(0, 1)[3, 0] = 8",
    "a reshaped table": "x.reshape(2, 6)[1, 1:4] = 0",
    "a mask on a row": "row = x[0]; row[row > 0] = 0",
    "a slice in an attribute": "holder.part = x[1]; holder.part += 1",
    "a slice of a slice": "outer = x[1:]; inner = outer[0]; inner += 1; out = outer",
    "two parts of one row": "row = x[0]; x[0, 0] = 7; row[1] = 5",
    "a running total": "out = v[0]; out += v[1]",
    "a helper that scales its argument": "def scale(t): t *= 2\nscale(x[1]); scale(v[::2])",
    "a copy stays apart": "out = x[0] + 0; out += 1; picked = x[[0]]; picked += 1",
    # With gradients through the writes
    "filling outputs": "out = T.zeros((3, 4))\nfor t in range(3): out[t] = p[t] * t\n(out * out).sum().backward()",
    "filling by chained indices": "out = T.zeros((3, 4)); out[1][2] = p[0, 0] * 2; (out * out).sum().backward()",
    "a residual on a slice": "out = p * 2; part = out[:, :2]; part += p[:, 2:]; (out * out).sum().backward()",
    "masking logits": "out = p * 2; out[:, 0] = -9; T.tanh(out).sum().backward()",
    "a Q target": "y = p * 2; out = y.detach() + 0; out[0, i] = 1; ((y - out) ** 2).sum().backward()",
    "a straight-through estimator": "out = p * 2; out.data = out.data.round(); (out * out).sum().backward()",
    "an unrecorded shift": "out = p * 2\nwith T.no_grad(): out += 1\n(out * out).sum().backward()",
    "a parameter written into a buffer": "v[1:] = p[0, 1:]; (v * v).sum().backward()",
}
REFUSED = {
    "a slice of a parameter while recording": ("row = p[0]; row += 1", "view of a leaf"),
    "a row that has changed since": ("row = x[0]; x[0] = 1; row += 1", "has changed"),
    "a detach from before the step": ("old = p.detach(); p.data -= 1; old *= 2", "has changed"),
    "a gradient from before accumulating": ("g = p.grad; p.sum().backward(); g *= 2", "has changed"),
    "two views of one place": ("a, b = x[0], x[:, 0]; a += 1; b += 1", "has changed"),
}


def world(library):
    rng, make = np.random.default_rng(0), torch.tensor if library is torch else td.Tensor
    x, v, p, weight, bias = (make(rng.normal(size=s).astype("float32")) for s in [(3, 4), 4, (3, 4), (4, 3), 4])
    p.requires_grad = True
    (p * p).sum().backward()
    m = library.nn.Linear(3, 4)
    m.load_state_dict({"weight": weight, "bias": bias})
    names = {"x": x, "v": v, "p": p, "m": m, "i": make(1), "rows": make([2, 0]), "holder": SimpleNamespace()}
    return names | {"T": library, "nn": library.nn}


def outcome(script, library, wrap):
    names = world(library)
    body = "".join(f"\n    {line}" for line in ["out = None", *script.split("\n"), "return out"])
    exec(f"def script(x, v, p, i, rows):{body}", names)
    out = wrap(names["script"])(*[names[name] for name in ("x", "v", "p", "i", "rows")])
    tensors = [names["x"], names["v"], names["p"], names["p"].grad, *names["m"].parameters(), out]
    return [None if x is None else np.array(x.detach().numpy()) for x in tensors]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_write_does_what_it_does_in_pytorch(name, run):
    for found, expected in zip(outcome(SCRIPTS[name], td, run), outcome(SCRIPTS[name], torch, lambda f: f)):
        assert (found is None) == (expected is None)
        if expected is not None:
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", REFUSED)
def test_a_write_that_cannot_go_through_is_refused(name, run):
    script, words = REFUSED[name]
    with pytest.raises(RuntimeError, match=words):
        outcome(script, td, run)
