"""The progress bar and the HParams row of a training job."""

import dataclasses
from typing import Any

from tqdm import tqdm

from keras_cycle.callbacks.events import EventFile
from keras_cycle.models.training.callback import TrainingCallback
from keras_cycle.runs.folder import RunFolder


class HParamsLogger(TrainingCallback):
    """Makes the run in `directory` a row of TensorBoard's HParams table, with `job`'s settings."""

    def __init__(self, job: Any, directory: RunFolder) -> None:
        super().__init__()
        self.job, self.directory = job, directory

    def on_train_begin(self, logs: Any = None) -> None:
        if self.position.step == 0:
            plan = self.job.plan
            settings = {"recipe": self.job.recipe.name, "preset": plan.preset, "seed": plan.seed}
            settings |= dataclasses.asdict(self.job.configured)
            events = EventFile(self.directory.tensorboard, "hparams")
            events.write_hparams(str(self.directory.path.absolute()), settings)


class ProgressBar(TrainingCallback):
    """Moves one `bar`, with a total of 1, through a whole run. Keras shows one for each epoch."""

    order = 0

    def __init__(self, bar: tqdm) -> None:
        super().__init__()
        self.bar = bar

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        loss = f", loss {logs['loss']:.4g}" if logs and "loss" in logs else ""
        self.bar.set_postfix_str(f"epoch {self.position.epoch + 1}{loss}", refresh=False)
        self.bar.update(self.position.progress - self.bar.n)
