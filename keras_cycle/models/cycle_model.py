"""The trainable model: Keras's `compile`, `fit` and `evaluate` over a table."""

import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
from keras.callbacks import Callback

from keras_cycle import backend
from keras_cycle.axes import AxisSpec
from keras_cycle.backend import keras_internals, serializable
from keras_cycle.data.covariates import list_covariates
from keras_cycle.layers import Frame
from keras_cycle.models.inputs import to_array
from keras_cycle.models.sampling.calibrated import CalibratedPosterior
from keras_cycle.models.sampling.export import export_sampler
from keras_cycle.models.sampling.recalibration import set_spread
from keras_cycle.models.summary import list_nested_models, print_summary
from keras_cycle.models.table.table import Table
from keras_cycle.models.table.two_cycles import infer_consistency, infer_shapes, two_cycles
from keras_cycle.models.training import loop
from keras_cycle.models.training.batches import (
    ArrayBatches,
    Batch,
    BatchReader,
    check_pairs,
    create_sources,
    create_validation_source,
)
from keras_cycle.models.training.calibration import NOT_CALIBRATED_MESSAGE, Calibration
from keras_cycle.models.training.callback import CallbackArgument, select_callbacks
from keras_cycle.models.training.divergence import DivergenceRecovery
from keras_cycle.models.training.loss_trackers import Losses, LossTrackers
from keras_cycle.models.training.scores import DrawMetrics, create_missing_scores
from keras_cycle.models.training.state import RunningMeans, TrainingState
from keras_cycle.models.training.stopping import (
    EarlyStoppingOnPlateau,
    EarlyStoppingWithCooldown,
    TimeLimit,
)
from keras_cycle.models.training.trainer import FitContext, Trainer
from keras_cycle.optimizers.optimizer_group import create_optimizer_group

_UNLIMITED_EPOCHS = 100_000


@serializable
class CycleModel(CalibratedPosterior):
    """Trains the networks of a `Table` in turns, each with an optimizer of its own.

    `CycleModel(generator, encoder, critic)` gives the paper's wiring; see `two_cycles` for what
    the networks take, and for further arguments. If the generator is a functional model that
    enlarges images by a whole factor, and the critic takes no measurement, `consistency` defaults
    to `DownsampleConsistency`. Any other variant is `CycleModel(table=...)`.

    Args:
        table: The networks and their wiring, in place of the first three arguments.
        frame: How the networks see the data. By default, as it is.
        any_size, measurement_range, axes, measurement_axes, measurement_limits: As for `Posterior`.
        epochs: The default for `fit` without `minutes`. `None` is one epoch.
        batch_size: The default for `fit` and `evaluate`.
        slice_size: The micro-batch size: the most cases that one device computes at once. It saves
            memory and leaves the update unchanged. By default only a CPU uses micro-batches, and
            only for large `casewise` tables.
        default_callbacks: The callbacks of every `fit`. By default, `DivergenceRecovery`.
        stop_patience: Adds `EarlyStoppingOnPlateau` with this patience.
        guarded_term: Adds `EarlyStoppingWithCooldown` for this term, and `Calibration`. Given
            arrays and no validation data, `fit` then holds some cases out.
        seed: Fixes shuffling and noise. By default, it follows `keras.utils.set_random_seed`.

    Attributes:
        position: The `TrainingState`.
        default_callbacks: A list to read or edit. It is saved with the model.
    """

    stop_patience = CallbackArgument(EarlyStoppingOnPlateau, "patience")
    guarded_term = CallbackArgument(EarlyStoppingWithCooldown, "term", Calibration)

    def __init__(
        self,
        generator: keras.Layer | None = None,
        encoder: keras.Layer | None = None,
        critic: keras.Layer | None = None,
        *,
        table: Table | None = None,
        frame: Frame | None = None,
        any_size: bool = False,
        measurement_range: Sequence[float] | None = None,
        axes: str | AxisSpec | None = None,
        measurement_axes: str | AxisSpec | None = None,
        measurement_limits: Mapping[str, list[float]] | None = None,
        epochs: int | None = None,
        batch_size: int = 200,
        slice_size: int | None = None,
        default_callbacks: Sequence[Callback] | None = None,
        stop_patience: int | None = None,
        guarded_term: str | None = None,
        seed: int | None = None,
        name: str | None = None,
        **wiring: Any,
    ) -> None:
        networks, shapes = (generator, encoder, critic), None
        if table is None and None not in networks:
            shapes = infer_shapes(generator) if frame is None else None
            if shapes:
                wiring.setdefault("consistency", infer_consistency(critic, *shapes))
            table = two_cycles(*networks, **wiring)
        elif table is None or wiring or networks != (None, None, None):
            raise TypeError("Give a generator, an encoder and a critic, or else a `table` alone.")
        super().__init__(
            table,
            frame,
            any_size,
            measurement_range,
            axes,
            measurement_axes,
            measurement_limits,
            name=name,
        )
        self.epochs = epochs
        self.batch_size = batch_size
        self.slice_size = slice_size
        self.position = TrainingState(random.getrandbits(31) if seed is None else seed)
        self.loss_trackers = LossTrackers(table)
        self.default_callbacks = list(
            [DivergenceRecovery()] if default_callbacks is None else default_callbacks
        )
        if stop_patience:
            self.stop_patience = stop_patience
        if guarded_term:
            self.guarded_term = guarded_term
        self._trainer: Trainer | None = None
        if shapes:
            self.build(*shapes)

    @property
    def generator(self) -> keras.Layer | None:
        return self.table.networks.get("generator")

    @property
    def encoder(self) -> keras.Layer | None:
        return self.table.networks.get("encoder")

    @property
    def critic(self) -> keras.Layer | None:
        return self.table.networks.get("critic")

    @property
    def metrics(self) -> list[keras.Metric]:
        return self.loss_trackers.metrics

    @property
    def fit_context(self) -> FitContext | None:
        """The data and the callbacks of the running `fit`, if there is one."""
        return self._trainer.context if self._trainer else None

    @property
    def stop_reason(self) -> str | None:
        """A sentence on why the latest `fit` stopped before its last epoch, if it did."""
        return self.position.stop_reason

    def build(self, input_shape: tuple, target_shape: tuple | None = None) -> None:
        with backend.get_replicas(self).scope():
            super().build(input_shape, target_shape)
        if self.compiled:
            self._get_trainer()

    def compile(
        self,
        optimizer: Any = "adam",
        run_eagerly: bool = False,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
        steps_per_execution: int | str = "auto",
        metrics: Sequence[Any] | None = None,
    ) -> None:
        """Sets the optimizers. The losses come from the table.

        Call it again after freezing or unfreezing a network.

        Args:
            optimizer: One optimizer, which is copied for each update, or a dict of them by update.
            run_eagerly: As in Keras.
            jit_compile: As in Keras. It has no effect on torch.
            auto_scale_loss: Whether each optimizer scales its loss under `mixed_float16`.
            steps_per_execution: The maximum number of steps that run on the device before the
                host fetches their losses and calls the callbacks. `"auto"` is 1 on a CPU and on
                torch, and elsewhere up to 100, within half a second.
            metrics: Keras metrics of the targets and one draw each. They are measured on all
                validation cases, and in training on each epoch's last batch.
        """
        is_automatic = steps_per_execution == "auto"
        steps: Any = 1 if is_automatic else steps_per_execution
        if not isinstance(steps, int) or steps < 1:
            raise ValueError(
                "`steps_per_execution` must be 'auto' or a positive integer. "
                f"Received: {steps_per_execution!r}"
            )
        layers = keras_internals.list_layers(self.table)
        scale_loss = auto_scale_loss and any(one.compute_dtype == "float16" for one in layers)
        with backend.get_replicas(self).scope():
            super().compile(
                create_optimizer_group(list(self.table.updates), optimizer, scale_loss),
                run_eagerly=run_eagerly,
                jit_compile=jit_compile if keras.backend.backend() != "torch" else False,
                auto_scale_loss=False,
                steps_per_execution=steps,
            )
        self.has_automatic_steps_per_execution = is_automatic
        self.draw_metrics = DrawMetrics(metrics)
        self.position.reset_divergence()  # Its snapshots are of the previous optimizers.
        self._trainer = None
        if self.built:
            self._get_trainer()

    def _get_trainer(self, source: Any = None) -> Trainer:
        """Returns the trainer, after building the model for `source` or checking its shapes."""
        if not self.compiled:
            raise ValueError("Call `compile()` before training or evaluating the model.")
        if isinstance(source, ArrayBatches):
            shapes = [tuple(array.shape[1:]) for array in source.arrays[:2]]
            if not self.built:
                self.build(*[(None, *shape) for shape in shapes])
            self.check_shapes(*shapes)
        elif source is not None and not self.built:
            self.build(*[(None, *part.shape[1:]) for part in next(iter(source))[:2]])
        replicas = backend.get_replicas(self)
        if self._trainer is None or self._trainer.replicas != replicas:
            self._trainer = Trainer(self, replicas)
        return self._trainer

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        verbose: int | str = "auto",
        callbacks: Sequence[Callback] | None = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        *,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Sequence[int] = 1,
        minutes: float | None = None,
        covariates: Any = (),
        validation_covariates: Any = (),
    ) -> keras.callbacks.History:
        """Keras's `fit`, with measurements as `x` and targets as `y`.

        An epoch is one pass over the data, shared among the updates. Arrays may be memory maps.

        Args:
            x: Measurements, a dataset of pairs, or a simulator: `x(case_count, seed)` returns
                `(measurements, targets)`. It is called for each batch, 100 times an epoch unless
                `steps_per_epoch` is given, and also supplies the default validation data.
            callbacks: They run with `default_callbacks`, and replace those of their own class.
            minutes: Adds `TimeLimit(minutes)`. `epochs` is then an upper limit, if given.
            covariates: An array or a list of them, as for `build`. Static ones may be left out.
            validation_covariates: Those of `validation_data`.
        """
        backend.check_training_support()
        given = [*(callbacks or ()), *([] if minutes is None else [TimeLimit(minutes)])]
        given += create_missing_scores([*self.default_callbacks, *given])
        if x is None and y is not None:
            self.require_unconditional()
        replicas = backend.get_replicas(self)
        callbacks = select_callbacks(self.default_callbacks, given, replicas)
        if epochs is None:
            is_timed = any(isinstance(one, TimeLimit) for one in callbacks)
            epochs = _UNLIMITED_EPOCHS if is_timed else self.epochs or 1
        epochs = min(epochs, keras.config.max_epochs() or epochs)
        batch_size = batch_size or self.batch_size
        sources = create_sources(
            self._pack_pairs((x, y, sample_weight), covariates, "`covariates`"),
            self._pack_pairs(validation_data, validation_covariates, "`validation_covariates`"),
            batch_size=batch_size,
            validation_batch_size=validation_batch_size or batch_size,
            validation_split=validation_split,
            needs_validation=any(getattr(one, "needs_validation", False) for one in callbacks),
            position=self.position,
            shuffle=shuffle,
            steps_per_epoch=steps_per_epoch,
        )
        trainer = self._get_trainer(sources[0])
        context = FitContext(*sources, batch_size, callbacks, epochs)
        verbose = 0 if replicas.rank else verbose
        options = verbose, steps_per_epoch, validation_steps, validation_freq
        with replicas.scope(), trainer.enter_fit(context):
            set_spread(self, 1.0)
            self.discard_calibration()
            loop.FitLoop(trainer, context, *options).run(initial_epoch)
        return self.history

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Sequence[Callback] | None = None,
        return_dict: bool = False,
        covariates: Any = (),
    ) -> Losses | list[float]:
        """Keras's `evaluate`: every term, without instance noise, on the same latents each time."""
        if x is None:
            self.require_unconditional()
        pairs = x if y is None else (x, y, sample_weight)
        pairs = self._pack_pairs(pairs, covariates, "`covariates`")
        x = create_validation_source(pairs, batch_size or self.batch_size)
        trainer, data = self._get_trainer(x), BatchReader(x, steps)
        callback_list = loop.create_callback_list(self, callbacks or (), verbose, data)
        with trainer.replicas.scope():
            logs = loop.run_evaluation(trainer, data, callback_list)
        return logs if return_dict else list(logs.values())

    def _pack_pairs(self, data: Any, covariates: Any, argument: str) -> Any:
        """Returns a tuple of arrays with packed inputs as its first, and other `data` as it is."""
        if isinstance(data, tuple | list) and data[1] is not None:
            measurements, targets = check_pairs(self.convert_measurements(data[0]), data[1])
            inputs = self._pack_inputs(measurements, covariates, targets, argument)
            return (inputs, targets, *data[2:])
        if list_covariates(covariates):
            raise ValueError(
                f"{argument} goes with arrays of measurements and targets. A dataset must yield "
                "the result of `model.pack_inputs`. Received: covariates without such arrays"
            )
        return data

    def train_step(self, data: Any) -> Losses:
        """Takes one step of the update that is due, and returns that step's logs."""
        backend.check_training_support()
        trainer = self._get_trainer([data])
        with trainer.replicas.scope():
            [(_, losses)] = trainer.train_step([Batch.unpack(data)])
        return self.loss_trackers.update_state(losses)

    def test_step(self, data: Any) -> Losses:
        """Returns every term on one batch."""
        trainer, means = self._get_trainer([data]), RunningMeans()
        with trainer.replicas.scope():
            trainer.test_step([Batch.unpack(data)], 0, means)
        return self.loss_trackers.update_state(means.results)

    def train_on_batch(
        self, x: Any, y: Any, sample_weight: Any = None, *, return_dict: bool = False
    ) -> Losses | list[float]:
        """As in Keras. A list has NaN for the metrics of other updates, which a dict omits."""
        logs = self.train_step((self.convert_measurements(x), to_array(y), sample_weight))
        return logs if return_dict else [metric.result() for metric in self.metrics]

    def test_on_batch(
        self, x: Any, y: Any, sample_weight: Any = None, return_dict: bool = False
    ) -> Losses | list[float]:
        logs = self.test_step((self.convert_measurements(x), to_array(y), sample_weight))
        return logs if return_dict else list(logs.values())

    def summary(
        self,
        line_length: int | None = None,
        *,
        print_fn: Callable[[str], Any] | None = None,
        expand_nested: bool = False,
        show_trainable: bool = False,
    ) -> None:
        """Prints each network's shapes and size, and each update's terms.

        With `expand_nested`, Keras's summary of each network follows, with these arguments.
        """
        print_summary(self, line_length, print_fn)
        for network in list_nested_models(self.table) if expand_nested else ():
            network.summary(line_length, print_fn=print_fn, show_trainable=show_trainable)

    def export(
        self,
        filepath: str | Path,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Writes the sampler as an artifact that runs without this package.

        Args:
            filepath: Where to write it.
            format: As in Keras. A SavedModel has the endpoints `serve(measurements)`, which returns
                a new draw for each case, and `generate(measurements, latents)`. Other formats hold
                `generate` alone.
            verbose: As in Keras.
            input_signature: A list of one `keras.InputSpec`, for a batch of measurements. By
                default the batch size may vary, and with `any_size` the spatial shape too.
            **kwargs: Options of the format.
        """
        export_sampler(self, filepath, format, verbose, input_signature, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        self.position.save(store)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self.position.load(store, self.guarded_term is not None)
        if self.position.needs_calibration and self.fit_context is None:
            warnings.warn(NOT_CALIBRATED_MESSAGE, stacklevel=2)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "slice_size": self.slice_size,
            "default_callbacks": keras.saving.serialize_keras_object(list(self.default_callbacks)),
            "seed": self.position.seed,
        }

    def get_compile_config(self) -> dict[str, Any]:
        # Whether to use XLA is left to the backend that loads the model.
        if not self.compiled:
            return {}
        config = {"optimizer": keras.saving.serialize_keras_object(self.optimizer)}
        if metrics := self.draw_metrics.metrics:
            config["metrics"] = keras.saving.serialize_keras_object(metrics)
        if not self.has_automatic_steps_per_execution:
            config["steps_per_execution"] = self.steps_per_execution
        return config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
