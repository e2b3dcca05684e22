"""Checkpoints that survive a kill, a full disk and a loss that diverges."""

import contextlib
import json
import math
import signal
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from keras_cycle.data.storage import atomic_write
from keras_cycle.models.training.callback import TrainingCallback
from keras_cycle.models.training.divergence import (
    describe_non_finite_loss,
    describe_non_finite_weights,
)

_MIN_TRAINING_TO_SAVING_RATIO = 40
_MIN_SECONDS_WITHIN_EPOCH = 30.0


class Checkpoint(TrainingCallback):
    """Keeps the latest good state of a model in one `.keras` file.

    The file is replaced atomically, and never by a model whose weights are not finite or whose loss
    has spiked. Without `DivergenceRecovery`, a loss that is not finite raises `FloatingPointError`.

    Args:
        path: The file.
        every_seconds: Time between saves; 0 saves after every batch. By default, saves come at
            the ends of epochs and each half minute, but take at most 1/40 of the time.
        note: Returns something to keep, as JSON, in the archive's comment. It is then always in
            step with the weights, as a second file could not be.
    """

    order = 0
    writes_files = True  # So of several processes, only the first runs it.

    def __init__(
        self,
        path: str | Path,
        every_seconds: float | None = None,
        note: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__()
        self.path, self.every_seconds, self.note = Path(path), every_seconds, note
        self._saved_at = time.monotonic()
        self._save_seconds = 0.0
        self._interrupted_at: float | None = None

    def save(self) -> None:
        """Saves the model now, or raises `FloatingPointError` if a weight is not finite."""
        start_time, model = time.monotonic(), self.model
        if cause := describe_non_finite_weights(model):
            raise self._create_divergence_error(cause)
        with atomic_write(self.path) as temporary_path:
            model.save(temporary_path)
            if self.note is not None:
                with zipfile.ZipFile(temporary_path, "a") as archive:
                    archive.comment = json.dumps(self.note()).encode()
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - start_time

    @contextlib.contextmanager
    def saving_on_interrupt(self) -> Iterator[None]:
        """Defers Ctrl-C and SIGTERM until the step ends and is saved, unless they repeat."""
        can_handle = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if can_handle else ()
        previous_handlers = {
            number: signal.signal(number, self._handle_signal) for number in numbers
        }
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
        if self._interrupted_at is not None:
            raise self._create_interrupt()

    def get_max_steps(self) -> float:
        return 1 if self.every_seconds == 0 else math.inf

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        self._save_if_due(logs or {}, _MIN_SECONDS_WITHIN_EPOCH)

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        # Resuming from here would overrule whatever has just ended training.
        if not self.model.stop_training:
            self._save_if_due(logs or {}, 0.0)

    def _save_if_due(self, logs: dict[str, float], min_seconds: float) -> None:
        position = getattr(self.model, "position", None)
        can_recover = position is not None and bool(position.snapshots)
        if not can_recover and (cause := describe_non_finite_loss(logs)):
            raise self._create_divergence_error(cause)
        interval = self.every_seconds
        if interval is None:
            interval = max(min_seconds, _MIN_TRAINING_TO_SAVING_RATIO * self._save_seconds)
        is_interrupted = self._interrupted_at is not None
        if not is_interrupted and time.monotonic() - self._saved_at < interval:
            return
        if can_recover and self._may_have_diverged():
            return  # The next steps either clear the suspicion or roll the weights back.
        self.save()
        if is_interrupted:
            raise self._create_interrupt()

    def _may_have_diverged(self) -> bool:
        has_spiked = any(self.position.divergence.spike_counts.values())
        return has_spiked or describe_non_finite_weights(self.model) is not None

    def _handle_signal(self, number: int, frame: object) -> None:
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
        # One keypress can arrive twice, from the terminal and from a parent that passes it on.
        elif time.monotonic() - self._interrupted_at > 0.5:
            raise KeyboardInterrupt

    def _create_interrupt(self) -> KeyboardInterrupt:
        return KeyboardInterrupt(f"Saved {self.path}; run the same command to resume.")

    def _create_divergence_error(self, cause: str) -> FloatingPointError:
        exists = self.path.exists()
        outcome = f"{self.path} is the last good checkpoint" if exists else "no model is saved"
        return FloatingPointError(f"Training stopped: {cause}; {outcome}.")
