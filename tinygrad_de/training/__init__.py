"""The training loop, and the classic methods around it: penalties, learning rates, diagnosis and recurrent learning."""

from tinygrad_de.arrays.spellings import add_hints as _add_hints
from tinygrad_de.training.diagnosis import Decomposition, Diagnosis, bias_variance, diagnose
from tinygrad_de.training.fitting import TrainingStopped, fit
from tinygrad_de.training.forecasting import NARX, lagged_windows
from tinygrad_de.training.history import History
from tinygrad_de.training.learning_rates import RangeTest, curvature, learning_rate_test, optimal_learning_rate
from tinygrad_de.training.loading import DataLoader
from tinygrad_de.training.metrics import accuracy
from tinygrad_de.training.passes import evaluate
from tinygrad_de.training.penalties import l1_penalty, l2_penalty, penalised
from tinygrad_de.training.recurrent import bptt, dynamic_backpropagation, feed_back, rtrl
from tinygrad_de.training.splits import bootstrap, split

__all__ = [
    "NARX", "DataLoader", "Decomposition", "Diagnosis", "History", "RangeTest", "TrainingStopped", "accuracy",
    "bias_variance", "bootstrap", "bptt", "curvature", "diagnose", "dynamic_backpropagation", "evaluate", "feed_back",
    "fit", "l1_penalty", "l2_penalty", "lagged_windows", "learning_rate_test", "optimal_learning_rate", "penalised",
    "rtrl", "split",
]  # fmt: skip

_add_hints({"DataLoader": DataLoader}, "torch")
