"""The callback that calibrates a model's spread at the end of a fit."""

from typing import Any

import keras

from keras_cycle.backend import serializable
from keras_cycle.models.inputs import check_arrays
from keras_cycle.models.sampling.recalibration import (
    estimate_cost_in_steps,
    recalibrate,
    set_spread,
)
from keras_cycle.models.training.batches import ArrayBatches, to_batch_sequence
from keras_cycle.models.training.callback import TrainingCallback

NOT_CALIBRATED_MESSAGE = (
    "This model is not calibrated, so its spread may be too small: it was saved during `fit`, or "
    "trained without validation data. Finish the fit, or call "
    "`keras_cycle.callbacks.Calibration().calibrate(model, validation_data)`."
)


@serializable
class Calibration(TrainingCallback):
    """Matches the spread of each `LatentMap` to its errors on `fit`'s validation data.

    A model that is saved before this has run, such as a checkpoint, warns when it is loaded.
    """

    needs_validation = True
    order = 1  # Other callbacks may restore earlier weights when training ends.

    def calibrate(self, model: keras.Model, validation_data: Any) -> None:
        """Calibrates `model` now.

        Args:
            model: A trained `CycleModel`.
            validation_data: `(measurements, targets)` that it was not trained on, or a dataset.
        """
        context = model.fit_context
        batch_size = context.batch_size if context else model.batch_size
        if isinstance(validation_data, tuple | list):
            validation_data = ArrayBatches(check_arrays(*validation_data), batch_size)
        set_spread(model, 1.0)
        model.discard_calibration()
        recalibrate(model, to_batch_sequence(validation_data), model.position.step * batch_size)
        model.position.needs_calibration = False

    def on_train_begin(self, logs: Any = None) -> None:
        self.position.needs_calibration = True

    def on_train_end(self, logs: Any = None) -> None:
        if (validation_data := self.model.fit_context.validation_data) is not None:
            self.calibrate(self.model, validation_data)

    def estimate_closing_steps(self) -> int:
        context = self.model.fit_context
        if context.validation_data is None:
            return 0
        source = context.validation_data
        case_count = len(source.case_indices) if isinstance(source, ArrayBatches) else None
        return estimate_cost_in_steps(case_count, context.batch_size)
