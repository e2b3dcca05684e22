"""The train job: checked pairs in, a run directory out. Running it again resumes."""

import contextlib
import dataclasses
import hashlib
import math
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_cycle import data, diagnostics
from keras_cycle.axes import AxisSpec
from keras_cycle.data.grids import record_metadata
from keras_cycle.data.reading import parse_source_path
from keras_cycle.data.splits import LARGEST_WHOLE_SIDE
from keras_cycle.operators import Operator, serialization
from keras_cycle.runs import auditing
from keras_cycle.runs.console import create_progress_bar, start_backend
from keras_cycle.runs.folder import Progress, RunFolder, get_versions
from keras_cycle.runs.loading import load_file
from keras_cycle.runs.plan import TrainingPlan, TrainingPolicy

# With no budget given, the small preset aims at this many of its batches, and stops at this time.
DEFAULT_STEPS = 3000
DEFAULT_MINUTES = 3.5
# Shorter epochs would spend much of that time on validation.
_MIN_STEPS_PER_EPOCH = 50
# Reserved from a time budget for the last validation, statistics and checkpoint.
_RESERVED_SECONDS = 3
_MAX_VALIDATION_CASES = 4000
_MAX_VALIDATION_PIXELS = 800_000


def train(
    pairs: data.Pairs,
    out: str | Path,
    plan: TrainingPlan | None = None,
    callbacks: Sequence[Any] = (),
) -> diagnostics.Report | None:
    """Trains a model in the run directory `out`, or resumes it there, and returns its audit."""
    policy = RunFolder(out).read_policy()
    job = TrainingJob(pairs, plan or TrainingPlan(), policy)
    from keras_cycle.runs.monitors import HParamsLogger

    return job.run(out, [*callbacks, HParamsLogger(job, RunFolder(out))])


class TrainingJob:
    """A plan whose defaults are resolved from the data and the recipe.

    Args:
        pairs: The data.
        plan: What to train.
        policy: How to resolve the defaults. A run that resumes uses its stored policy instead.

    Attributes:
        recipe: The recipe's class.
        dataset: The three splits.
        settings: The typed settings that go to `build`.
        configured: The recipe with every setting's value.
        steps_per_epoch: The length of an epoch, in batches.
        epochs: The maximum number of epochs, or `None`.
        minutes: The maximum training time, or `None`.
        keeps_best_weights: Whether a model with no `guarded_term` ends with the weights of its
            lowest `val_crps`. The paper keeps the last ones.
    """

    def __init__(
        self, pairs: data.Pairs, plan: TrainingPlan, policy: TrainingPolicy | None = None
    ) -> None:
        _require_within_bounds(pairs, plan.bounds)
        start_backend()
        from keras_cycle import registry

        self.pairs, self.plan = pairs, plan
        self.recipe = registry.find(plan.recipe or registry.DEFAULT_RECIPE)
        # The CRPS cannot tell an unconditional model's images from noise with their marginals.
        is_conditional = getattr(self.recipe, "conditional", True)
        self.keeps_best_weights = is_conditional and plan.preset != "paper"
        self._resolve_defaults(policy or TrainingPolicy())

    def _resolve_defaults(self, policy: TrainingPolicy) -> None:
        pairs, plan, recipe = self.pairs, self.plan, self.recipe
        # Patches would leave a recipe that is tied to one size unable to sample these images.
        largest_whole = LARGEST_WHOLE_SIDE * (1 if recipe.any_size else 2)
        self.policy = policy
        self.dataset = data.split(pairs, plan.seed, plan.patch, largest_whole, policy)
        train = self.dataset.train

        preset_batch_size = recipe.configure(plan.preset).batch_size
        self.settings: dict[str, Any] = {"batch_size": preset_batch_size}
        if policy.adapt_schedule:
            self.settings |= recipe.choose_defaults(
                plan.preset,
                pairs.measurement_axes.get_canonical_shape(train.measurements.shape[1:]),
                pairs.axes.get_canonical_shape(train.targets.shape[1:]),
            )
        texts = {name: value for name, value in plan.settings.items() if isinstance(value, str)}
        self.settings |= {**plan.settings, **recipe.parse(texts)}
        if plan.epochs is not None:
            self.settings["epochs"] = plan.epochs
        configured = recipe.configure(plan.preset, **self.settings)
        batch_size = configured.batch_size

        self.minutes = plan.minutes
        self.steps_per_epoch = math.ceil(self.dataset.epoch_size / batch_size)
        has_default_epochs = "epochs" not in self.settings and plan.preset == "small"
        step_count = DEFAULT_STEPS
        if has_default_epochs and policy.adapt_schedule:
            steps_per_pass = math.ceil(len(train) / batch_size)
            minimum = min(_MIN_STEPS_PER_EPOCH, steps_per_pass)
            self.steps_per_epoch = max(self.steps_per_epoch, minimum)
            step_count *= max(1, preset_batch_size // batch_size)
        if has_default_epochs and plan.minutes is None:
            epochs = max(configured.epochs, math.ceil(step_count / self.steps_per_epoch))
            self.settings["epochs"], self.minutes = epochs, DEFAULT_MINUTES
        self.configured = recipe.configure(plan.preset, **self.settings)
        self.epochs: int | None = None if plan.minutes else self.configured.epochs

    def build(self) -> Any:
        """Returns a new compiled model."""
        from keras_cycle import callbacks, registry

        model = registry.build(
            self.recipe,
            self.dataset.train.measurements,
            self.dataset.train.targets,
            operator=self.pairs.operator,
            covariates=self.dataset.train.covariates,
            axes=self.pairs.axes,
            preset=self.plan.preset,
            bounds=self.plan.bounds,
            quantization_step=self.plan.quantization_step,
            atoms=self.plan.atoms,
            patches=self.dataset.patch is not None,
            seed=self.plan.seed,
            precision=self.plan.precision,
            **self.settings,
        )
        if packing := model.frame.packing:  # `build` saw only the training cases, or their patches.
            packing.static_arrays = self.dataset.static_arrays
        if self.keeps_best_weights and not model.guarded_term:
            model.default_callbacks.append(callbacks.RestoreBestWeights())
        return model

    def run(self, out: str | Path, callbacks: Sequence[Any] = ()) -> diagnostics.Report | None:
        """Fills the run directory `out`. Returns the audit, unless the plan has none."""
        from keras_cycle import backend

        devices, directory = self.plan.devices, RunFolder(out)
        if (policy := directory.read_policy(self.policy)) != self.policy:
            self._resolve_defaults(policy)
        with backend.use_devices(devices) if devices > 1 else contextlib.nullcontext():
            self._replicas = backend.get_replicas()
            if self._replicas.rank == 0:
                return self._run_primary(directory, callbacks)
            self._run_worker(directory)
            return None

    def _run_worker(self, directory: RunFolder) -> None:
        """Trains on this process's shard of each batch, if the primary sends a schedule."""
        if (schedule := self._replicas.broadcast_object(None)) is not None:
            model = load_file(directory.model) if directory.model.exists() else self.build()
            self._fit(model, schedule)

    def _run_primary(
        self, directory: RunFolder, callbacks: Sequence[Any]
    ) -> diagnostics.Report | None:
        command, started = self.describe_command(), time.monotonic()
        directory.require_usable(command)
        # Building can still refuse the data, and should do so before the directory exists.
        model = None if directory.model.exists() else self.build()
        details = self._collect_details()
        if model is not None and not model.support.is_unrestricted:
            details["notes"].append(f"Possible values: {model.support}.")
        with directory.acquire_directory(command, details):
            print(*details["notes"], sep="\n", flush=True)
            held_out = auditing.choose_cases(
                self.dataset.test, self.plan.audit_cases, self.pairs.axes, bool(self.dataset.patch)
            )
            if len(held_out):
                directory.write_held_out(held_out, self.pairs.operator)
            if (progress := directory.read_progress()) is not None:
                with warnings.catch_warnings():
                    warnings.filterwarnings(
                        "ignore", ".*not calibrated"
                    )  # `fit` will calibrate it.
                    model = load_file(directory.model)
                print("Training has already finished." if progress.finished else "Resuming.")
            if progress is None or not progress.finished:
                elapsed_seconds = progress.seconds if progress else 0.0
                self._fit_with_checkpoints(model, directory, started - elapsed_seconds, callbacks)
            else:
                self._replicas.broadcast_object(None)
            print(f"The model is {directory.model}")
            if not len(held_out):
                return None
            return auditing.audit_model(model, directory, self.pairs.operator)

    def _fit_with_checkpoints(
        self, model: Any, directory: RunFolder, start_time: float, callbacks: Sequence[Any]
    ) -> None:
        """Trains to the end. `start_time` is when an uninterrupted run would have begun."""
        from keras_cycle.callbacks import Checkpoint, LatentStatistics
        from keras_cycle.runs.monitors import ProgressBar

        is_finished = False

        def get_progress() -> dict[str, Any]:
            return dataclasses.asdict(
                Progress(round(time.monotonic() - start_time, 2), is_finished)
            )

        checkpoint = Checkpoint(directory.model, self.plan.checkpoint_seconds, note=get_progress)
        checkpoint.set_model(model)
        schedule: dict[str, Any] = {"initial_epoch": model.position.epoch, "epochs": self.epochs}
        if self.minutes is not None:
            reserved_seconds = min(_RESERVED_SECONDS, 0.05 * 60 * self.minutes)
            used_seconds = reserved_seconds + time.monotonic() - start_time
            schedule["minutes"] = max(self.minutes - used_seconds / 60, 1e-6)
        with (
            checkpoint.saving_on_interrupt(),
            create_progress_bar("Training", 1, model.position.progress) as bar,
        ):
            monitors = [ProgressBar(bar), LatentStatistics(directory.tensorboard)]
            schedule = self._replicas.broadcast_object(schedule)
            self._fit(model, schedule, [*callbacks, *monitors, checkpoint])
            if (cases := self.dataset.calibration) is not None:
                training_measurements = self.dataset.train.measurements
                model.calibrate(
                    cases.measurements,
                    cases.targets,
                    cases.groups,
                    training_measurements,
                    self.plan.seed,
                    cases.covariates,
                )
            is_finished = True
            checkpoint.save()
            bar.update(1 - bar.n)
        if model.stop_reason:
            print(model.stop_reason)

    def _fit(self, model: Any, schedule: dict[str, Any], callbacks: Sequence[Any] = ()) -> None:
        batch_size, validation = self.configured.batch_size, self.dataset.validation
        pixel_count = auditing.count_pixels_per_case(validation, self.pairs.axes)
        case_count = _MAX_VALIDATION_PIXELS // pixel_count
        validation = validation.take(min(_MAX_VALIDATION_CASES, max(batch_size, case_count)))
        if self.plan.slice_size is not None:
            model.slice_size = self.plan.slice_size
        model.fit(
            self.dataset.train.measurements,
            self.dataset.train.targets,
            batch_size=batch_size,
            steps_per_epoch=self.steps_per_epoch,
            validation_data=(validation.measurements, validation.targets),
            covariates=self.dataset.train.covariates,
            validation_covariates=validation.covariates,
            callbacks=callbacks,
            verbose=0,
            **schedule,
        )

    def describe_command(self) -> dict[str, Any]:
        """Returns everything that decides the weights. Files count by content, not by name."""
        plan, pairs = self.plan, self.pairs
        is_file = (plan.recipe or "").lower().endswith(".py")
        has_default_axes = pairs.axes == AxisSpec.from_rank(len(pairs.axes.letters))
        return {
            "recipe": self.recipe.name,
            "recipe_sha256": _hash_bytes(Path(str(plan.recipe)).read_bytes()) if is_file else None,
            "preset": plan.preset,
            "seed": plan.seed,
            "minutes": self.minutes,
            "precision": None if plan.precision == "float32" else plan.precision,
            "settings": dataclasses.asdict(self.configured),
            "operator": self._describe_operator(pairs.operator),
            "axes": None if has_default_axes else str(pairs.axes),
            "bounds": plan.bounds and [str(bound) for bound in plan.bounds],
            "quantization_step": plan.quantization_step,
            "atoms": plan.atoms,
            "pool": pairs.pool,
            "patch": self.dataset.patch,
            "data_sha256": pairs.digests,
        }

    def _describe_operator(self, operator: Operator | None) -> dict[str, Any] | None:
        if operator is None:
            return None
        if arrays := serialization.to_arrays(operator):
            name, content = repr(operator), arrays["operator_argument"]
        else:  # A user's own operator can be identified only by its output.
            name, content = type(operator).__name__, operator(self.dataset.train.targets[:2], 0)
        return {"name": name, "sha256": _hash_bytes(content.tobytes())}

    def _collect_details(self) -> dict[str, Any]:
        """Returns what run.json records beside the command."""
        from keras_cycle import backend

        device = backend.describe_device()
        if device["unused_gpu"]:
            warnings.warn(
                f"{device['unused_gpu']} is present, but {device['backend']} computes on the CPU. "
                f"Install its CUDA build, with the extra `{device['backend']}-cuda`.",
                stacklevel=1,
            )
        test_pairs = self.pairs.test or self.pairs
        sources = [self.pairs.targets, self.pairs.measurements]
        sources += [test_pairs.targets, test_pairs.measurements]
        sources += [entry.source for entry in (*self.pairs.covariates, *test_pairs.covariates)]
        labels = list(dict.fromkeys(source.label for source in sources if source is not None))
        return {
            "policy": dataclasses.asdict(self.policy),
            "sources": labels,
            "source_paths": [str(parse_source_path(label)[0].absolute()) for label in labels],
            "fill_value": self.pairs.fill_value,
            "metadata": {
                "targets": record_metadata(self.pairs.targets, self.pairs.pool),
                "measurements": record_metadata(self.pairs.measurements),
            },
            "notes": [*self._list_notes(), f"Backend {device['backend']}, on {device['device']}."],
            "backend": device["backend"],
            "device": device["device"],
            "versions": get_versions(str(device["backend"])),
        }

    def _list_notes(self) -> list[str]:
        limits = [f"{self.epochs:,} epoch{'s' * (self.epochs > 1)}"] if self.epochs else []
        limits += [f"{self.minutes:g} min"] if self.minutes else []
        budget = " or ".join(limits) + ", whichever ends first" * (len(limits) > 1)
        notes = [*self.dataset.notes, f"Recipe {self.recipe.name} ({self.plan.preset}): {budget}."]
        if self.dataset.patch and not self.recipe.any_size:
            notes.append(
                f"{self.recipe.name} is tied to one size: it will sample single patches only. "
                "The default recipe samples inputs of any size."
            )
        return notes


def _require_within_bounds(pairs: data.Pairs, bounds: tuple[float, float] | None) -> None:
    low, high = pairs.value_range
    tolerance = 1e-6 * (high - low)
    if bounds is not None and (low < bounds[0] - tolerance or high > bounds[1] + tolerance):
        raise ValueError(
            f"The targets must lie within the bounds {bounds[0]:g},{bounds[1]:g}. "
            f"Received: {low:g} to {high:g} in {pairs.targets.label}"
        )


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
