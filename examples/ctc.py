"""Read lines of handwritten digits with a bidirectional GRU and the CTC loss, which needs no positions of the digits.

A line has 1 to 8 digits with random gaps. Lines are padded to a few widths, and their true lengths are data, so a few
compiled programs serve them all.
"""

import digits
import numpy as np
from options import parse
from tqdm import trange

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn, optim

SIDE, BATCH, LONGEST, BLANK = 16, 32, 8, 10
STRIDE = 4
"""Columns of the image for each step of the sequence."""


class Reader(nn.Module):
    """From lines (batch, 16, width) to log-probabilities (steps, batch, 11)."""

    def __init__(self, width=64):
        self.columns = nn.Conv1d(SIDE, width, 3 * STRIDE, stride=STRIDE, padding=STRIDE)
        self.context = nn.GRU(width, width, bidirectional=True)
        self.output = nn.Linear(2 * width, BLANK + 1)

    def forward(self, lines, steps):
        features = F.relu(self.columns(lines)).transpose(2, 0, 1)
        return F.log_softmax(self.output(self.context(features, lengths=steps)[0]))


def batch_of_lines(images, labels, rng):
    """Lines, their digits, and how many steps and digits each has."""
    counts = rng.integers(1, rng.integers(2, LONGEST + 1), size=BATCH, endpoint=True)
    chosen = rng.integers(len(images), size=(BATCH, LONGEST))
    ends = np.cumsum(SIDE + rng.integers(6, size=(BATCH, LONGEST)), axis=1)
    widths = ends[np.arange(BATCH), counts - 1]
    lines = np.zeros((BATCH, SIDE, -(-widths.max() // 64) * 64), "float32")
    for line, rows, row_ends, count in zip(lines, chosen, ends, counts):
        for row, end in zip(rows[:count], row_ends):
            line[:, end - SIDE : end] = (images[row, 0] + 1) / 2
    return lines, labels[chosen], -(-widths // STRIDE), counts


def spelled(path):
    """Merge repeats, then drop blanks."""
    return path[(np.diff(path, prepend=BLANK) != 0) & (path != BLANK)]


def edit_distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(row[j] + 1, above[j + 1] + 1, above[j] + (x != y)))
    return row[-1]


def main(arguments=None):
    options = parse(__doc__, digits.FORMAT, arguments, steps=3000)
    data, device = digits.prepare(digits.read(options.data), SIDE, seed=0), options.device
    td.manual_seed(0)
    rng, model = np.random.default_rng(0), Reader().to(device)
    optimizer = optim.AdamW(model.parameters(), lr=6e-3, weight_decay=0.1)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    @td.jit
    def step(lines, targets, steps, counts):
        optimizer.zero_grad()
        loss = F.ctc_loss(model(td.asarray(lines, device=device), steps), targets, steps, counts, blank=BLANK)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    for _ in (progress := trange(options.steps, desc="Training")):
        loss = step(*batch_of_lines(data.x_train, data.y_train, rng))
        schedule.step()
        progress.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)

    mistakes, total = 0, 0
    for _ in range(30):
        lines, targets, steps, counts = batch_of_lines(data.x_test, data.y_test, rng)
        with td.no_grad():
            paths = model(td.Tensor(lines, device=device), steps).argmax(axis=-1).numpy().T
        for path, target, length, count in zip(paths, targets, steps, counts):
            mistakes += edit_distance(spelled(path[:length]), target[:count])
        total += counts.sum()
    means = np.stack([data.x_train[data.y_train == digit].mean(axis=0).ravel() for digit in range(10)])
    nearest = F.cdist(data.x_test.reshape(len(data.x_test), -1), means).argmin(axis=1).numpy()
    error, baseline = mistakes / total, (nearest != data.y_test).mean()
    print(f"Wrong, missing or extra digits on held-out lines: {error:.1%}, with {step.traces} compiled programs.")
    print(f"The nearest class mean, given each digit already cut out: {baseline:.1%}.")
    return error, baseline


if __name__ == "__main__":
    main()
