"""The functions behind the layers, with PyTorch's names, argument order and channels-first layout."""

from tinygrad_de.arrays.elementwise import relu as relu
from tinygrad_de.arrays.elementwise import sigmoid as sigmoid
from tinygrad_de.arrays.elementwise import tanh as tanh
from tinygrad_de.arrays.spellings import add_hints as _add_hints
from tinygrad_de.nn.functional.activations import *  # noqa: F403
from tinygrad_de.nn.functional.attention import *  # noqa: F403
from tinygrad_de.nn.functional.connections import *  # noqa: F403
from tinygrad_de.nn.functional.ctc import *  # noqa: F403
from tinygrad_de.nn.functional.distances import *  # noqa: F403
from tinygrad_de.nn.functional.dropouts import *  # noqa: F403
from tinygrad_de.nn.functional.gumbel import *  # noqa: F403
from tinygrad_de.nn.functional.likelihoods import *  # noqa: F403
from tinygrad_de.nn.functional.local_normalization import *  # noqa: F403
from tinygrad_de.nn.functional.losses import *  # noqa: F403
from tinygrad_de.nn.functional.margins import *  # noqa: F403
from tinygrad_de.nn.functional.normalization import *  # noqa: F403
from tinygrad_de.nn.functional.padding import *  # noqa: F403
from tinygrad_de.nn.functional.patches import *  # noqa: F403
from tinygrad_de.nn.functional.pooling import *  # noqa: F403
from tinygrad_de.nn.functional.resizing import *  # noqa: F403
from tinygrad_de.nn.functional.sampling import *  # noqa: F403
from tinygrad_de.nn.functional.sparse import *  # noqa: F403
from tinygrad_de.nn.functional.thresholds import *  # noqa: F403
from tinygrad_de.nn.functional.unpooling import *  # noqa: F403

_add_hints(globals(), "F")
