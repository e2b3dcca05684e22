"""Shows in TensorBoard what becomes of a model's draws, losses and latents."""

import collections
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_cycle.callbacks.events import EventFile
from keras_cycle.callbacks.latent_evaluation import (
    LATENTS,
    LOSSES,
    OPTIMIZER,
    QUALITY,
    LatentEvaluation,
    compute_reference_values,
    summarize_latents,
)
from keras_cycle.data.storage import select_evenly
from keras_cycle.models import CycleModel
from keras_cycle.models.inputs import to_array
from keras_cycle.models.training.batches import read_cases
from keras_cycle.models.training.scores import SCORE_NAMES

_MAX_CASES, _MAX_VALUES = 128, 2**15
_MAX_ENCODED_CASES = 1024


class LatentStatistics(keras.callbacks.Callback):
    """Logs a model's draws, losses, latents and optimizers for TensorBoard. Steps count epochs.

    It writes Keras's runs `train` and `validation`, and a run `reference` with the values of a true
    posterior. It warns, once each, if the generator ignores z or the encoder collapses. It changes
    nothing in training.

    A `CycleModel` is evaluated on up to 128 validation cases, or else training cases. Losses are
    logged after every epoch. The rest is logged after the first and the last, and in between as
    often as `time_share` allows.

    Args:
        log_dir: The parent directory of the runs.
        time_share: The fraction of the training time to spend; 1 logs everything after every epoch.
        encoder: For any other Keras model: the layer or model that maps `data` to latents.
        data: An array of the encoder's inputs, or a list of arrays if it has several. Their
            statistics go to the run `validation`.
    """

    writes_files = True  # So of several processes, only the first runs it.

    def __init__(
        self,
        log_dir: str | Path,
        time_share: float = 0.03,
        encoder: keras.Layer | None = None,
        data: Any = None,
    ) -> None:
        super().__init__()
        if not 0 <= time_share <= 1:
            raise ValueError(f"`time_share` must lie between 0 and 1. Received: {time_share}")
        if (encoder is None) != (data is None):
            raise ValueError("Give both `encoder` and `data`, or neither. Received: one of them")
        self.log_dir, self.time_share = log_dir, time_share
        self.encoder, self.data = encoder, data

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_cycle_model = isinstance(self.model, CycleModel)
        if self.encoder is None and not self._is_cycle_model:
            raise TypeError(
                "LatentStatistics needs `encoder` and `data`, or a CycleModel. "
                f"Received: {type(self.model).__name__}"
            )
        self._start_time, self._seconds_spent = time.monotonic(), 0.0
        self._event_files: dict[str, EventFile] = {}
        self._epoch_count = 0
        self._summarized_epoch: int | None = None
        self._cases: list[np.ndarray] = []
        self._cases_run = "validation"
        self._warned_networks: set[str] = set()

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float] | None = None) -> None:
        self._epoch_count = self.model.position.epoch if self._is_cycle_model else epoch + 1
        self._log_losses(logs or {})
        budget_seconds = self.time_share * (time.monotonic() - self._start_time)
        if self._summarized_epoch is None or self._seconds_spent <= budget_seconds:
            self._log_summaries()

    def on_train_end(self, logs: Any = None) -> None:
        if self._summarized_epoch != self._epoch_count:
            self._log_summaries()

    def _log_losses(self, logs: Mapping[str, float]) -> None:
        entries: dict[str, dict[str, float]] = collections.defaultdict(dict)
        if self._is_cycle_model:
            statistics = self.model.fit_context.optimizer_statistics
            entries["train"] = {f"{OPTIMIZER}/{name}": v for name, v in statistics.items()}
            if "critic" in self.model.table.updates:
                logs = {"critic_steps": 1, **logs}
        for key, value in logs.items():
            run, name = ("validation", key[4:]) if key.startswith("val_") else ("train", key)
            if name.endswith("_steps") or name.startswith("learning_rate"):
                entries[run][f"{OPTIMIZER}/{name}"] = value
            elif run == "validation" and self._is_score(name):
                entries[run][f"{QUALITY}/{name}"] = value
            else:
                entries[run][f"{LOSSES}/{name}"] = value
        self._logged_tags = entries["validation"].keys()
        for run, run_entries in entries.items():
            self._write(run, run_entries)

    def _is_score(self, name: str) -> bool:
        return self._is_cycle_model and name in SCORE_NAMES and name not in self.model.table.terms

    def _log_summaries(self) -> None:
        if not self._epoch_count:
            return
        start_time, self._summarized_epoch = time.monotonic(), self._epoch_count
        if self.encoder is None:
            self._log_cycle_model()
        else:
            self._log_encoder(self.encoder)
        self._seconds_spent += time.monotonic() - start_time

    def _log_cycle_model(self) -> None:
        self._cases = self._cases or self._select_cases()
        if len(self._cases[0]) < 2:
            return
        evaluation = LatentEvaluation(self.model, *self._cases)
        if evaluation.has_diverged():
            return  # A run that has diverged is for `DivergenceRecovery` to report.
        entries = evaluation.create_summaries()
        # The logs' own scores are of more cases, and are those that callbacks act on.
        self._write(self._cases_run, {t: entries[t] for t in entries if t not in self._logged_tags})
        self._write("reference", compute_reference_values(entries, len(self._cases[0])))
        for network, fault in evaluation.find_faults().items():
            if network not in self._warned_networks:
                self._warned_networks.add(network)
                warnings.warn(f"After epoch {self._epoch_count}, {fault}", stacklevel=2)

    def _select_cases(self) -> list[np.ndarray]:
        context = self.model.fit_context
        sources = {"validation": context.validation_data, "train": context.training_data}
        for self._cases_run, source in sources.items():
            # Reading a generator would take its batches away from `fit`.
            if source is not None and not isinstance(source, Iterator):
                return read_cases(source, _MAX_CASES, _MAX_VALUES)
        return [array[:_MAX_CASES] for array in context.last_batch.fetch_arrays()[:2]]

    def _log_encoder(self, encoder: keras.Layer) -> None:
        def select_rows(array: Any) -> Any:
            rows = to_array(array)[select_evenly(len(array), _MAX_ENCODED_CASES)]
            return keras.ops.convert_to_tensor(rows)

        # Of several outputs, such as a VAE's mean and log variance, the first is the latent.
        outputs = keras.tree.flatten(encoder(keras.tree.map_structure(select_rows, self.data)))
        latents = to_array(outputs[0]).reshape(len(outputs[0]), -1).astype(float)
        if np.isfinite(latents).all():
            entries = summarize_latents(f"{LATENTS}/encoded", latents)
            self._write("validation", entries)
            self._write("reference", compute_reference_values(entries, len(latents)))

    def _write(self, run: str, entries: Mapping[str, Any]) -> None:
        if not entries:
            return
        if run not in self._event_files:
            self._event_files[run] = EventFile(Path(self.log_dir, run), "latent")
        self._event_files[run].write(self._epoch_count, entries)
