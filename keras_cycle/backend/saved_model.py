"""Writes a sampler as a TensorFlow SavedModel."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_cycle.backend.defaults import Tensor


def write_sampler(
    generator: keras.Model,
    specs: Sequence[keras.InputSpec],
    path: str | Path,
    verbose: bool | None,
    **options: Any,
) -> None:
    """Writes the endpoints `serve(measurements)` and `generate(measurements, latents)`.

    Args:
        generator: A model on the TensorFlow backend, with that `generate` method and a
            `compute_latent_shape(measurements)`.
        specs: The specifications of the measurements and the latents.
        path: The directory to write.
        verbose: Whether to print the endpoints. `None` prints them, as in Keras.
        **options: Go to `ExportArchive.write_out`.
    """
    import tensorflow as tf

    def serve(measurements: Tensor) -> Tensor:
        # With no seed attribute, the kernel seeds itself. A `SeedGenerator` or `tf.random.normal`
        # would store its state or the global seed, and all servers would repeat the same draws.
        shape = generator.compute_latent_shape(measurements)
        latents = tf.raw_ops.RandomStandardNormal(shape=shape, dtype=tf.float32)
        return generator.generate(measurements, tf.ensure_shape(latents, specs[1].shape))

    archive = keras.export.ExportArchive()
    for variable in generator.variables:
        archive.track(variable.value)
    archive.add_endpoint("serve", serve, specs[:1])
    archive.add_endpoint("generate", generator.generate, specs)
    archive.write_out(str(path), verbose=verbose is not False, **options)
