"""A physics-informed network: from a few measurements of a damped oscillator, find its constants and its future.

The network u(t) is trained to fit the measurements, and to satisfy u'' + 2 ζ ω u' + ω² u = 0 over twice their span.
The frequency ω and the damping ratio ζ are learned too. Training differentiates through second derivatives.
"""

import re

import csv_table
import numpy as np
from matplotlib.figure import Figure
from options import parse
from tqdm import trange

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn, optim

FORMAT = "a CSV file with a header and columns of time and displacement from rest, over one to three periods"
FREQUENCY, DAMPING = 5.0, 0.1  # Of the simulated oscillator.


def simulated(t):
    return np.exp(-DAMPING * FREQUENCY * t) * np.cos(FREQUENCY * np.sqrt(1 - DAMPING**2) * t)


def add_options(parser):
    parser.add_argument("--time", help="the column of times; by default the one named like a time, or that never turns")
    parser.add_argument("--displacement", help="the column of displacements, if the file has further numbers")
    csv_table.add_options(parser)


def time_column(table, name):
    if name is not None:
        return table.column(name)
    columns = [cells for _, cells in table.cells.items()]
    found = [cells for cells in columns if re.match(r"(?i)time|zeit|sec|t([\W_]|$)", cells.name)]
    if len(found) != 1:  # A swing goes up and down, and time does not.
        readings = [(cells, csv_table.as_numbers(cells, mark).dropna()) for cells in found or columns for mark in ".,"]
        steady = [(cells, x) for cells, x in readings if x.is_monotonic_increasing or x.is_monotonic_decreasing]
        found = list({cells.name: cells for cells, x in steady if x.nunique() > len(cells) / 2}.values())
    if len(found) != 1:
        raise ValueError(f"it is not clear which of {list(table.cells)} is the time. Name it with --time")
    return found[0]


def displacement_column(table, name, time):
    if name is not None:
        return table.column(name)
    others = [cells for title, cells in table.cells.items() if title != time.name]
    found = [cells for cells in others if cells.str.match(r"[-+−(]?[.,]?\d").any() and cells.nunique() > 1]
    named = [cells for cells in found if re.match(r"(?i)displacement|position|angle|[uxy]([\W_]|$)", cells.name)]
    found = named if len(named) == 1 else found
    if len(found) != 1:
        raise ValueError(f"it needs one column of displacements among {list(table.cells)}. Name it with --displacement")
    return found[0]


def measurements(options):
    if options.data is None:
        t = np.linspace(0, 2, 30)
        return t, simulated(t) + np.random.default_rng(0).normal(0, 0.02, t.shape)
    try:
        table = csv_table.Table(options.data, options, options.time)
        time = time_column(table, options.time)
        columns = time, displacement_column(table, options.displacement, time)
        t, u = (table.numbers(cells).to_numpy() for cells in columns)
        if len(t) < 8 or not np.ptp(t) or not np.ptp(u):
            raise ValueError(f"it holds {len(t)} rows, but needs 8 or more, of varying numbers")
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot use {options.data}: {error}\nGive {FORMAT}.") from None
    print(f"Read {len(t)} measurements of {columns[1].name!r} against {time.name!r}")
    return t, u


class Oscillator(nn.Module):
    """Time is scaled so that the measurements span 0 to 1."""

    def __init__(self):
        self.network = nn.Sequential(nn.Linear(1, 32), td.sin, nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
        nn.init.uniform_(self.network[0].weight, -15, 15)
        nn.init.uniform_(self.network[0].bias, -np.pi, np.pi)
        self.log_frequency, self.damping = nn.Parameter(2.5), nn.Parameter(0.0)

    def forward(self, t):
        return self.network(t[:, None])[:, 0]

    def residual(self, t):
        """The equation's left side, divided by ω². Each u depends on its own t, so the gradient of a sum is du/dt."""
        velocity = td.grad(lambda t: self(t).sum())
        acceleration = td.grad(lambda t: velocity(t).sum())
        frequency = td.exp(self.log_frequency)
        return (acceleration(t) / frequency + 2 * self.damping * velocity(t)) / frequency + self(t)


def main(arguments=None):
    options = parse(__doc__, FORMAT, arguments, add_options, steps=6000)
    times, values = measurements(options)
    start, span, scale, device = times.min(), np.ptp(times), abs(values).max(), options.device
    t, u = (td.Tensor(x, dtype="float32", device=device) for x in ((times - start) / span, values / scale))
    td.manual_seed(0)
    model = Oscillator().to(device)
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    @td.jit
    def step(horizon):
        optimizer.zero_grad()
        loss = F.mse_loss(model(t), u) + td.mean(model.residual(horizon * td.rand(128, device=device)) ** 2)
        loss.backward()
        optimizer.step()

    for done in trange(options.steps, desc="Training"):
        # Beyond the measurements u = 0 solves the equation too. Moving the horizon slowly keeps training away from it.
        step(min(1 + 2 * done / options.steps, 2.0))
        schedule.step()

    frequency, damping = np.exp(model.log_frequency.item()) / span, model.damping.item()
    grid = np.linspace(0, 2, 401, dtype=np.float32)
    future, predicted = start + span * grid.astype(float), scale * model(td.Tensor(grid, device=device)).numpy()
    print(f"Learned: frequency {frequency:.3f}, damping ratio {damping:.3f}")
    print(f"RMS distance from the measurements: {scale * F.mse_loss(model(t), u).item() ** 0.5:.4f}")
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    if options.data is None:
        error = np.sqrt(np.mean((predicted - simulated(future))[grid > 1] ** 2))
        print(
            f"True:    frequency {FREQUENCY:.3f}, damping ratio {DAMPING:.3f}. RMS error of the forecast: {error:.4f}"
        )
        axes.plot(future, simulated(future), color="0.8", linewidth=5, label="exact solution")
    axes.plot(future, predicted, label="network")
    axes.plot(times, values, "k.", label="measurements")
    axes.set(xlabel="Time", ylabel="Displacement", title="The equation carries the network beyond the measurements")
    axes.legend()
    figure.savefig(options.output / "oscillator.png", dpi=110)
    print(f"Wrote {options.output / 'oscillator.png'}")
    return frequency, damping


if __name__ == "__main__":
    main()
