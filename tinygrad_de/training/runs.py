"""What `fit` keeps between epochs: the history, the best and the last good weights, and the checkpoint."""

from __future__ import annotations

import math
import os

from tinygrad_de.engine.tensor import Tensor
from tinygrad_de.optim import LBFGS
from tinygrad_de.optim.swa_utils import AveragedModel
from tinygrad_de.programs.journal import Journal
from tinygrad_de.training.data import to_array
from tinygrad_de.training.experiments import Experiment
from tinygrad_de.training.history import VALIDATION, History
from tinygrad_de.training.passes import Pass, has_finite_weights, state_of
from tinygrad_de.training.prefetching import foreign_random_state, set_foreign_random_state

DIVERGENCE_FACTOR = 1000


class Run:
    """The state of one call of `fit`. `names` are those of the history's curves."""

    def __init__(
        self,
        experiment: Experiment,
        average: AveragedModel | None,
        names: list[str],
        patience: int | None,
        checkpoint: str | os.PathLike[str] | None,
    ) -> None:
        if checkpoint is not None and not os.path.isdir(os.path.dirname(checkpoint) or "."):
            raise FileNotFoundError(f"fit: the folder of the checkpoint {checkpoint} does not exist. Create it")
        self.experiment, self.average, self.patience, self.checkpoint = experiment, average, patience, checkpoint
        self.task, self.optimizer, self.schedule = experiment.task, experiment.optimizer, experiment.schedule
        self.history = History({name: [] for name in names})
        self.leads = getattr(self.task.model, "rank", 0) == 0  # Of data-parallel ranks, one draws and writes.
        self.weights = state_of(self.task.model)
        self.best: list[Tensor] = []
        self.has_file = False
        self.described = {} if checkpoint is None else experiment.describe()
        self._begin()

    def _begin(self) -> None:
        self.state = state_of(self.task.model, self.optimizer) + (state_of(self.average) if self.average else [])
        self.latest = Journal(self.state, copied=True)
        self.good, self.lowest_loss = {self.history.epochs: self.latest}, math.inf

    def record(self, numbers: dict[str, float]) -> None:
        """Take note of a completed epoch."""
        history, before, self.latest = self.history, self.latest, Journal(self.state, copied=True)
        best = history[VALIDATION + "loss"][history.best_epoch - 1] if history.best_epoch else math.inf
        for name, value in numbers.items():
            history[name].append(value)
        if numbers["loss"] <= self.lowest_loss:
            # An epoch's loss says nothing of its last update, so its first weights stay candidates too.
            self.good, self.lowest_loss = {history.epochs: self.latest, history.epochs - 1: before}, numbers["loss"]
        if numbers.get(VALIDATION + "loss", math.inf) < best:
            history.best_epoch, self.best = (
                history.epochs,
                [x.detach().copy() for x in self.weights] if self.patience else [],
            )

    def out_of_patience(self) -> bool:
        return self.patience is not None and self.history.epochs - self.history.best_epoch >= self.patience

    def symptom(self, loss: float) -> str:
        """What shows that the epoch just run has diverged, or "" if nothing does."""
        first = self.history["loss"][0] if self.history.epochs else loss
        if not (math.isfinite(loss) and loss <= DIVERGENCE_FACTOR * max(abs(first), 1)):
            return f"the loss reached {loss:.3g}"
        return "" if has_finite_weights(self.task.model) else "a weight became NaN or infinite"

    def recover(self, symptom: str) -> str:
        """Go back to the better of the good states, the optimizer's included, and return advice."""
        losses = dict.fromkeys(self.good, 0.0)
        for epoch, journal in self.good.items() if len(self.good) > 1 else ():
            journal.restore()
            loss = Pass(self.task, compiled=False).measure()["loss"]
            losses[epoch] = math.inf if math.isnan(loss) else loss
        epoch = min(losses, key=losses.__getitem__)
        self.good[epoch].restore()
        if isinstance(self.optimizer, LBFGS):
            self.optimizer.history.pairs = []
        return (
            f"fit: training diverged in epoch {self.history.epochs + 1}: {symptom}. It went back to the weights "
            f"{f'after epoch {epoch}' if epoch else 'that it started with'}. Lower the learning rate from "
            f"{self.optimizer.lr:.3g} (td.training.learning_rate_test finds one), standardise the data, or pass "
            "clip_norm=1.0. If NaN comes at any rate, run inside `with td.detect_anomaly():` to find the operation."
        )

    def finish(self, epochs: int) -> str:
        """Give the model its best weights, if training was stopped by validation, and say which it has."""
        if self.history.stopped == "finished" and self.history.epochs < epochs:
            self.history.stopped = "patience"
        for weight, best in zip(self.weights, self.best):
            weight.assign(best)
        if self.best or self.history.stopped != "finished":
            self._save_returned_weights()
        if not self.best:
            return ""
        return f" The model now has the weights of epoch {self.history.best_epoch}, the best on the validation data."

    def _names(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self.task.model.state_dict(keep_vars=True).items()}

    def _outside_the_model(self) -> list[Tensor]:
        """What the optimizer trains besides the model, such as a loss's own parameters."""
        names = self._names()
        return [x for x in self.optimizer.parameters() if id(x) not in names]

    def save(self) -> None:
        if self.checkpoint is None:
            return
        from tinygrad_de import files

        names, loader = self._names(), self.task.loader
        saved = self.described | {
            "reached": self.experiment.reached(),
            "curves": self.history.curves,
            "best epoch": self.history.best_epoch,
            "best weights": {names[id(x)]: best for x, best in zip(self.weights, self.best) if id(x) in names},
            "other weights": self._outside_the_model(),
            "average": self.average and self.average.state_dict(),
            "order": (loader.seed, loader.epoch),
            "generators": None if loader.in_memory else foreign_random_state(),  # A dataset may draw from them.
        }
        if self.leads:
            files.save(self.checkpoint, self.task.model, self.optimizer, self.schedule, extra={"fit": saved})
        self.has_file = True
        self._wait_for_ranks()

    def _save_returned_weights(self) -> None:
        """`td.load` is to give what `fit` returned. The last epoch's weights stay in the file, to resume from."""
        if self.checkpoint is None or not self.has_file:
            return
        from tinygrad_de.files import checkpoints

        if self.leads:
            extra = checkpoints.load(self.checkpoint)
            if "last weights" not in extra["fit"]:
                extra["fit"]["last weights"] = checkpoints.read_weights(self.checkpoint)
            checkpoints.amend(self.checkpoint, self.task.model, extra)
        if self.history.stopped != "interrupted":  # Ctrl-C may have reached only some ranks.
            self._wait_for_ranks()

    def _wait_for_ranks(self) -> None:
        """Another rank may be about to read the file."""
        if hasattr(self.task.model, "barrier"):
            self.task.model.barrier()

    def resume(self) -> None:
        if self.checkpoint is None or not os.path.exists(self.checkpoint):
            return
        from tinygrad_de import files

        saved, model = files.load(self.checkpoint).get("fit"), self.task.model
        if not isinstance(saved, dict) or "settings" not in saved:
            raise files.CheckpointError(f"fit: {self.checkpoint} was not written by fit. Read it with td.load")
        weights = saved.get("last weights") or files.read_weights(self.checkpoint)
        try:
            for weight, array in zip(self._outside_the_model(), saved.get("other weights", ())):
                if weight.shape == array.shape:  # Otherwise loading the optimizer says what does not fit.
                    weight.assign(array)
            if difference := self.experiment.difference(self.described, saved, weights):
                raise files.CheckpointError(
                    f"fit: {self.checkpoint} is from a run with {difference}. Resume with the same, or start a new "
                    "file and take only the weights with td.load(path, model=model)"
                )
            files.load(self.checkpoint, model, self.optimizer, self.schedule)
        except BaseException:
            self.latest.restore()
            raise
        model.load_state_dict(weights)
        if self.average is not None and saved.get("average"):
            self.average.load_state_dict(saved["average"])
        self.described |= {"settings": self.described["settings"] | saved["settings"]}
        self.history.curves, self.history.best_epoch = saved["curves"], saved["best epoch"]
        self.task.loader.seed, self.task.loader.epoch = saved["order"]
        self.experiment.rewind()
        if saved.get("generators"):
            set_foreign_random_state(saved["generators"])
        best, names = saved["best weights"], self._names()
        if isinstance(best, dict) and best:  # Format version 1 has a list.
            best = [best.get(names.get(id(tensor)), tensor) for tensor in self.weights]
        self.best, self.has_file = [Tensor(to_array(array)) for array in best], True
        self._begin()
