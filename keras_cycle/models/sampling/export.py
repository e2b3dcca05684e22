"""Exports a sampler for serving, without this package. See `CycleModel.export`."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras

from keras_cycle.backend import Tensor, saved_model
from keras_cycle.layers import AutoregressiveMap
from keras_cycle.models.sampling.posterior import Posterior

_WORKER_SCRIPT = """
import pickle, sys, keras, keras_cycle
model = keras.saving.load_model(sys.argv[1], compile=False)
model.export(**pickle.load(sys.stdin.buffer))
"""


class _Generator(keras.Model):
    """Maps `[measurements, latents]` to draws, and holds no optimizer or training state."""

    def __init__(self, model: Posterior) -> None:
        super().__init__(dtype="float32", name="sampler")
        self.table: Any = model.table
        self.frame = model.frame
        self._preprocess, self._postprocess = model.preprocess_inputs, model.postprocess_outputs
        self.built = True

    def call(self, inputs: list[Tensor]) -> Tensor:
        return self.generate(*inputs)

    def compute_latent_shape(self, measurements: Tensor) -> tuple:
        condition_shape = keras.ops.shape(self._preprocess(measurements)["measurement"])
        if "latent" not in self.table.values:
            return condition_shape[0], 0
        return self.table.values["latent"].function.compute_output_shape(condition_shape)

    def generate(self, measurements: Tensor, latents: Tensor) -> Tensor:
        known = self._preprocess(measurements) | {"latent": latents}
        return self._postprocess(
            measurements, self.table.compute(["generated"], known)["generated"]
        )


def export_sampler(
    model: Posterior,
    filepath: str | Path,
    format: str,
    verbose: bool | None,
    input_signature: Any,
    **options: Any,
) -> None:
    """Implements `CycleModel.export`."""
    if not model.built:
        raise ValueError("The model is not built yet. Call `fit` or `build` before `export`.")
    shape = _resolve_measurement_shape(model, input_signature)
    specs = [
        keras.InputSpec("float32", shape, name="measurements"),
        keras.InputSpec("float32", (shape[0], *_get_latent_shape(model, shape)), name="latents"),
    ]
    if format != "tf_saved_model":
        # After `torch.export` has traced a model, that model gives wrong draws.
        _Generator(_copy_model(model)).export(filepath, format, verbose, [specs], **options)
    elif keras.backend.backend() == "tensorflow":
        saved_model.write_sampler(_Generator(model), specs, filepath, verbose, **options)
    else:
        arguments = {"filepath": filepath, "verbose": verbose, "input_signature": specs[:1]}
        _export_in_tensorflow_process(model, arguments | options)


def _resolve_measurement_shape(model: Posterior, input_signature: Any) -> tuple:
    """Returns the shape of a batch of measurements, with `None` for each size that may vary."""
    if input_signature is not None:
        (spec,) = keras.tree.flatten(input_signature)
        return tuple(spec.shape)
    shape = model.packed_shape
    # The order in which an `AutoregressiveMap` draws is a constant of one spatial shape.
    is_ordered = any(isinstance(one, AutoregressiveMap) for one in model.table.networks.values())
    if model.any_size and not is_ordered:
        axes = model.measurement_axes.derive_for_rank(len(shape))
        shape = axes.replace_spatial(shape, [None] * axes.spatial_rank)
    return (None, *shape)


def _get_latent_shape(model: Posterior, shape: tuple) -> tuple:
    if None not in shape[1:]:
        model.check_shapes(shape[1:])
        return model.latent_shape(shape[1:])
    if "latent" not in model.table.values:
        return (0,)
    return model.table.values["latent"].function.shape  # type: ignore[union-attr]


def _copy_model(model: Posterior) -> Posterior:
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.keras"))
        return keras.saving.load_model(path, compile=False)


def _export_in_tensorflow_process(model: Posterior, arguments: dict[str, Any]) -> None:
    """Gives JAX and torch the same artifact. Keras's converters cannot draw a dynamic batch."""
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.keras"))
        process = subprocess.run(
            [sys.executable, "-P", "-c", _WORKER_SCRIPT, path],
            input=pickle.dumps(arguments),
            stderr=subprocess.PIPE,
            env=os.environ | {"KERAS_BACKEND": "tensorflow"},
        )
    if process.returncode:
        cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(
            "The export failed in its TensorFlow process. If the model has custom layers, load "
            f"and export it with KERAS_BACKEND=tensorflow. Received: {cause[:300]}"
        )
