"""Modules, layers and losses. Their names, arguments and parameter shapes are PyTorch's."""

from tinygrad_de.arrays.spellings import add_hints as _add_hints
from tinygrad_de.nn import functional as functional
from tinygrad_de.nn import init as init
from tinygrad_de.nn import utils as utils
from tinygrad_de.nn.activations import *  # noqa: F403
from tinygrad_de.nn.attention import *  # noqa: F403
from tinygrad_de.nn.containers import *  # noqa: F403
from tinygrad_de.nn.dense import *  # noqa: F403
from tinygrad_de.nn.local import *  # noqa: F403
from tinygrad_de.nn.losses import *  # noqa: F403
from tinygrad_de.nn.module import *  # noqa: F403
from tinygrad_de.nn.normalization import *  # noqa: F403
from tinygrad_de.nn.recurrent import *  # noqa: F403
from tinygrad_de.nn.stateless import *  # noqa: F403
from tinygrad_de.nn.transformer import *  # noqa: F403

_add_hints(globals(), "nn")
