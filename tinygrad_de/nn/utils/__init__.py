"""Tools that work on a network's weights and gradients, under PyTorch's names."""

from tinygrad_de.nn.utils import parametrizations as parametrizations
from tinygrad_de.nn.utils import rnn as rnn
from tinygrad_de.nn.utils.vectors import *  # noqa: F403
from tinygrad_de.nn.utils.weights import *  # noqa: F403
from tinygrad_de.optim.clipping import clip_grad_norm_ as clip_grad_norm_
from tinygrad_de.optim.clipping import clip_grad_value_ as clip_grad_value_
