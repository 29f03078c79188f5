"""A graph attention network (Veličković and others, 2018) that learns digits from ten labels a class.

Each image is a node, linked to its nearest neighbours in pixel space. The baseline is the same network without links.
"""

import digits
import numpy as np
from options import parse
from tqdm import trange

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn, optim

LABELS_PER_CLASS = 10


class GraphAttention(nn.Module):
    """Each node takes a weighted mean of its neighbours. The weights are a softmax over its incoming edges."""

    def __init__(self, inputs, heads, width):
        self.dropout, self.project = nn.Dropout(0.3), nn.Linear(inputs, heads * width)
        self.sending = nn.init.xavier_uniform_(nn.Parameter(td.zeros((heads, width))))
        self.receiving = nn.init.xavier_uniform_(nn.Parameter(td.zeros((heads, width))))

    def forward(self, x, sources, targets):
        nodes = len(x)
        h = self.project(self.dropout(x)).reshape(nodes, *self.sending.shape)
        scores = (h * self.sending).sum(axis=-1)[sources] + (h * self.receiving).sum(axis=-1)[targets]
        weights = td.segment_softmax(F.leaky_relu(scores, 0.2), targets, nodes)
        return td.segment_sum(weights[..., None] * h[sources], targets, nodes).reshape(nodes, -1)


class Network(nn.Module):
    def __init__(self, inputs):
        self.hidden, self.output = GraphAttention(inputs, heads=4, width=16), GraphAttention(64, heads=1, width=10)

    def forward(self, x, *edges):
        return self.output(F.elu(self.hidden(x, *edges)), *edges)


def nearest_neighbours(x, count):
    """Edges (sources, targets) into each node from the `count` nodes that are nearest to it, itself among them."""
    blocks = [td.topk(F.cdist(x[start : start + 1000], x), count, largest=False) for start in range(0, len(x), 1000)]
    sources = td.concatenate([block.indices for block in blocks]).reshape(-1)
    return sources, td.arange(sources.size, device=x.device) // count


def accuracy(x, y, labelled, edges, steps):
    """Train on the labelled nodes, and test on all the others."""
    td.manual_seed(0)
    model, known = Network(x.shape[1]).to(x.device), td.Tensor(y[labelled], device=x.device)
    optimizer = optim.Adam(model.parameters(), lr=5e-3, weight_decay=5e-3)

    @td.jit
    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(x, *edges)[labelled], known).backward()
        optimizer.step()

    for _ in trange(steps, desc=f"{len(edges[0])} edges"):
        step()
    with td.no_grad():
        return np.delete(model.eval()(x, *edges).argmax(axis=1).numpy() == y, labelled).mean()


def main(arguments=None):
    options = parse(__doc__, digits.FORMAT, arguments, steps=300, neighbours=8)
    data = digits.prepare(digits.read(options.data), 16, seed=0)
    images, y = np.concatenate([data.x_train, data.x_test]), np.concatenate([data.y_train, data.y_test])
    x = td.Tensor(images.reshape(len(y), -1) / 2 + 0.5, device=options.device)
    rng = np.random.default_rng(0)
    labelled = np.concatenate([rng.permutation(np.flatnonzero(y == digit))[:LABELS_PER_CLASS] for digit in range(10)])
    linked = accuracy(x, y, labelled, nearest_neighbours(x, options.neighbours + 1), options.steps)
    alone = accuracy(x, y, labelled, nearest_neighbours(x, 1), options.steps)
    print(f"{len(y)} nodes, {len(labelled)} of them labelled. Of the others, right: {linked:.1%}.")
    print(f"The same network with no links between nodes: {alone:.1%}.")
    return linked, alone


if __name__ == "__main__":
    main()
