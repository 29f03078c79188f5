import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn, optim

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3) ** 3
Y = np.arange(8) % 2


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def make_run(hidden=4, device="cpu", kind=optim.Adam):
    layers = nn.Linear(3, hidden), nn.BatchNorm1d(hidden), nn.Dropout(0.3), nn.Linear(hidden, 2)
    model = nn.Sequential(*layers).to(device)
    optimizer = kind(model.parameters(), lr=0.05)
    return {"model": model, "optimizer": optimizer, "schedule": optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


def trainer(model, optimizer, schedule, wrap=lambda step: step):
    device = model[0].weight.device
    x, y = td.Tensor(X, device=device), td.Tensor(Y, device=device)

    @wrap
    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    def train(steps):
        return [(step().item(), schedule.step())[0] for _ in range(steps)]

    return train


def everything(run):
    states = {(name, key): value for name, part in run.items() for key, value in part.state_dict().items()}
    return {key: x.tolist() if isinstance(x, td.Tensor) else x for key, x in states.items()}, td.random.STATE.item()


def rewrite_header(path, **changes):
    with safetensors.safe_open(path, "np") as file:
        header, arrays = json.loads(file.metadata()["tinygrad_de"]), file.get_tensors()
    safetensors.numpy.save_file(arrays, path, {"tinygrad_de": json.dumps(header | changes)})


def test_a_resumed_run_continues_bit_for_bit(path, device):
    run = make_run(device=device)
    train = trainer(**run)
    train(3)
    td.save(path, **run)
    expected = train(4), everything(run)
    td.manual_seed(99)
    resumed = make_run(device=device)
    td.load(path, **resumed)
    assert (trainer(**resumed)(4), everything(resumed)) == expected


def test_a_step_that_is_already_compiled_sees_a_loaded_checkpoint(path):
    run = make_run()
    train = trainer(**run, wrap=td.jit)
    train(3)
    td.save(path, **run)
    expected = train(4)
    td.load(path, **run)
    assert train(4) == expected


@pytest.mark.filterwarnings("ignore:load. this file from an earlier release")
@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_format_version_still_loads(version):
    run = make_run()
    extra = td.load(Path(__file__).with_name(f"version_{version}.safetensors"), **run)
    assert extra["epoch"] == run["optimizer"].state_dict()["0.0.steps"].item() == 3
    np.testing.assert_allclose(trainer(**run)(4), extra["next_losses"], rtol=1e-4)


class Pair(nn.Module):
    def __init__(self, order):
        for name in order:
            setattr(self, name, nn.Parameter(np.full(3 if name in "ab" else 2, 0.1 * ord(name) - 9)))
        self.tied = self.a


def pair_run(order, kind):
    model, outside = Pair(order), nn.Parameter(np.ones(3))
    optimizer = kind([outside, *model.parameters()] if order[0] == "a" else [*model.parameters(), outside])

    def closure():
        optimizer.zero_grad()
        loss = (td.sin(3 * model.a) * outside + model.b**4).sum() + td.cos(model.c).sum()
        loss.backward()
        return loss

    return model, optimizer, outside, lambda: [optimizer.step(closure).item() for _ in range(3)]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    "kind", [optim.Adam, lambda x: optim.SGD(x, 0.01, momentum=0.9), lambda x: optim.LBFGS(x, 0.1, max_iter=1)]
)
def test_optimizer_state_follows_its_parameters_name(path, kind, together):
    model, optimizer, outside, train = pair_run("abc", kind)
    train()
    td.save(path, model, optimizer, extra={"outside": outside})
    model, optimizer, outside, resume = pair_run("cba", kind)
    outside.assign(td.load(path, model, optimizer if together else None)["outside"])
    if not together:
        td.load(path, optimizer=optimizer)
    np.testing.assert_allclose(resume(), train(), rtol=1e-12)


def test_an_optimizer_saved_alone_recognises_its_parameters_by_their_values(path):
    model, optimizer, outside, train = pair_run("abc", optim.Adam)
    train()
    td.save(path, optimizer=optimizer)
    other, optimizer, other_outside, resume = pair_run("cba", optim.Adam)
    with pytest.raises(td.CheckpointError, match="Load the weights first"):
        td.load(path, optimizer=optimizer)
    other.load_state_dict(model.state_dict())
    other_outside.assign(outside)
    td.load(path, optimizer=optimizer)
    np.testing.assert_allclose(resume(), train(), rtol=1e-12)


def test_optimizer_state_is_stored_by_name_and_refused_for_other_parameters(path):
    model = Pair("abc")
    td.save(path, model, optim.Adam([model.a]))
    assert "tinygrad_de/optimizer/a/mean" in safetensors.numpy.load_file(path)
    with pytest.raises(td.CheckpointError, match=r"group 0 .*lacks \['a'\].*has \['b'\]"):
        td.load(path, model, optim.Adam([model.b]))


def test_no_changed_byte_goes_unnoticed(path):
    model = nn.Linear(1, 2)
    optimizer = optim.SGD(model.parameters(), momentum=0.5)
    td.save(path, model, optimizer, extra={"epoch": 1})
    content = path.read_bytes()
    for position in range(len(content)):
        path.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        with pytest.raises(td.CheckpointError):
            td.load(path, model, optimizer)


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_floats_of_8_bits_load_exactly(path, kind):
    model, weight = nn.Linear(3, 8), X.astype(getattr(ml_dtypes, kind))
    safetensors.numpy.save_file({"weight": weight, "bias": np.ones(8, ml_dtypes.bfloat16)}, path)
    td.load(path, model)
    np.testing.assert_array_equal(model.weight.numpy(), weight.astype("float32"))


def test_a_valid_file_of_unusable_numbers_is_not_called_damaged(path):
    safetensors.numpy.save_file({"weight": np.ones(2, "complex64")}, path)
    with pytest.raises(td.CheckpointError, match="weight has the type C64"):
        td.read_weights(path)


def test_on_macos_the_drive_is_told_to_flush(path, monkeypatch):
    fcntl, commands = pytest.importorskip("fcntl"), []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: commands.append(command))
    td.save(path)
    assert commands == [51, 51]  # The file, then its folder.


def test_extra_values_come_back_as_they_were(path):
    grid = np.arange(12.0).reshape(3, 4)
    arrays = {
        "transposed": grid.T,
        "strided": grid[:, ::2],
        "reversed": grid[::-1],
        "broadcast": np.broadcast_to(grid[0], (5, 4)),
        "big_endian": grid.astype(">f4"),
        "scalar": np.array(3),
        "empty": grid[:0],
        "a/b": grid > 4,
    }
    values = {"best": float("inf"), "big": 2**70, "note": 'é"\n', 1: (None, [True]), "1": {"array": "not one"}}
    td.save(path, extra={**arrays, **values, "a": {"b": td.Tensor(grid).T}, "rate": np.float32(0.5)})
    extra = td.load(path)
    for name, array in arrays.items():
        assert extra[name].shape == array.shape
        np.testing.assert_array_equal(extra[name], array)
    np.testing.assert_array_equal(extra["a"]["b"], grid.T)
    assert {name: extra[name] for name in values} == values
    assert extra["rate"] == 0.5


def test_a_parameter_assigned_from_a_transpose_keeps_its_values(path):
    model, other = nn.Linear(3, 8), nn.Linear(3, 8)
    model.weight.assign(td.Tensor(X.reshape(3, 8)).T)
    td.save(path, model=model)
    td.load(path, model=other)
    np.testing.assert_array_equal(other.weight.numpy(), X.reshape(3, 8).T)


def test_the_random_state_is_left_alone_on_request_and_when_only_reading(path):
    model = nn.Linear(3, 2)
    td.save(path, model=model)
    td.manual_seed(5)
    td.load(path)
    td.load(path, model=model, random_state=False)
    assert td.random.STATE.item() == 5


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model


def test_ties_survive(path):
    model, other = tied(), tied()
    td.save(path, model=model)
    td.load(path, model=other)
    assert other[0].weight is other[1].weight
    np.testing.assert_array_equal(other(X).numpy(), model(X).numpy())


def test_untied_weights_do_not_load_into_a_tied_model(path):
    td.save(path, model=nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    with pytest.raises(td.CheckpointError, match=r"0\.weight and 1\.weight are tied"):
        td.load(path, model=tied())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(b"PK\x03\x04" + bytes(100)), "not a safetensors file"),
        (lambda path: rewrite_header(path, version=3), "version 3, and this release reads versions 1 to 2"),
        (lambda path: rewrite_header(path, version=1, checksums=None, random="seven"), "damaged"),
        (
            lambda path: rewrite_header(path, version=1, checksums=None, extra={"dict": [["a", {"array": "absent"}]]}),
            "damaged",
        ),
        (lambda path: safetensors.numpy.save_file({"w": X}, path), "holds no optimizer and no schedule"),
        (lambda path: td.save(path, **make_run(hidden=5)), r"0\.weight has shape \(5, 3\).*\(4, 3\)"),
        (lambda path: td.save(path, **make_run() | {"model": nn.Linear(3, 4)}), "missing keys.*'0.weight'.*'bias'"),
        (lambda path: td.save(path, **make_run(kind=optim.SGD)), "does not fit the optimizer.*SGD"),
        (lambda path: td.save(path, **make_run(hidden=5) | {"model": make_run()["model"]}), "optimizer.*group 0"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"), "damaged: .* does not match its checksum"),
        (
            lambda path: rewrite_header(path, version=1, checksums=None, schedule={"dict": []}),
            "does not fit the schedule",
        ),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(path, spoil, message):
    td.save(path, **make_run())
    spoil(path)
    run = make_run()
    trainer(**run)(3)
    before = everything(run)
    with pytest.raises(td.CheckpointError, match=message) as caught:
        td.load(path, **run)
    assert path.name in str(caught.value)
    assert everything(run) == before


def test_bad_arguments_are_explained_and_write_nothing(path):
    model, loop = nn.Linear(3, 2), []
    loop.append(loop)
    with pytest.raises(TypeError, match="path comes first"):
        td.save(model.state_dict(), path)
    with pytest.raises(TypeError, match="model is a dict"):
        td.save(path, model.state_dict())
    with pytest.raises(TypeError, match="extra/f, of type function"):
        td.save(path, extra={"f": lambda: 0})
    with pytest.raises(ValueError, match="contain themselves"):
        td.save(path, extra={"loop": loop})
    with pytest.raises(ValueError, match="dtype must be one of"):
        td.save(path, model=model, dtype="int8")
    model.bias.assign(1e6)
    with pytest.raises(ValueError, match="bias has values too large for float16"):
        td.save(path, model=model, dtype="float16")
    with pytest.raises(ValueError, match="not a regular file"):
        td.save(path.parent, model=model)
    with pytest.raises(td.TraceError, match="Call it outside"):
        td.jit(lambda: td.save(path, model=model))()
    with pytest.raises(FileNotFoundError):
        td.load(path, model=model)
    assert not list(path.parent.iterdir())


def test_saving_makes_folders_follows_links_and_keeps_permissions(tmp_path):
    target, link, plain = tmp_path / "new" / "real.safetensors", tmp_path / "latest", tmp_path / "plain"
    td.save(target)
    plain.touch()
    assert target.stat().st_mode == plain.stat().st_mode
    target.chmod(0o640)
    link.symlink_to(target)
    td.save(link, extra={"epoch": 2})
    assert link.is_symlink()
    assert (td.load(target), target.stat().st_mode & 0o777) == ({"epoch": 2}, 0o640)


def test_a_disk_that_is_found_full_on_flushing_keeps_the_previous_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    td.save(path, extra={"epoch": 1})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="unchanged"):
        td.save(path, extra={"epoch": 2})
    assert td.load(path) == {"epoch": 1}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("accident", ["kills", "no_space"])
def test_accidents_in_mid_save_never_lose_the_previous_file(path, accident):
    command = [sys.executable, Path(__file__).with_name("accidents.py"), accident, path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.stdout == "survived\n", result.stderr


def test_files_that_killed_writers_left_are_removed_once_they_are_old(path):
    old, recent = (path.with_name(f".{path.name}.{digit * 16}.partial") for digit in "01")
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    td.save(path)
    assert set(path.parent.iterdir()) == {path, recent}
