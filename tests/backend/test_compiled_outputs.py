"""TensorFlow's graph optimiser must not change what a built-in network computes.

TensorFlow reads `TF_ENABLE_ONEDNN_OPTS` on import, so the test runs this file as a script.
"""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest

VECTOR, SIGNAL, IMAGE, VOLUME = (3,), (4, 2), (4, 4, 2), (2, 4, 2, 2)


@pytest.mark.parametrize("onednn", ["1", "0"])
def test_compiled_outputs_and_gradients_equal_eager(onednn):
    environment = os.environ | {"KERAS_BACKEND": "tensorflow", "TF_ENABLE_ONEDNN_OPTS": onednn}
    errors = json.loads(subprocess.check_output([sys.executable, __file__], env=environment))
    assert errors
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


def shrink_architecture(architecture):
    """Drops repeated blocks and groups, which add tracing time and no new pattern of operations."""

    def shrink_block(block):
        groups = min(block.groups, 2)
        return block._replace(
            inner_filters=block.inner_filters // block.groups * groups,
            filters=min(block.filters, 64),
            groups=groups,
        )

    blocks = {
        name: tuple(dict.fromkeys(map(shrink_block, getattr(architecture, name))))
        for name in ("generator", "encoder", "critic")
    }
    return dataclasses.replace(architecture, stem=min(architecture.stem, 64), **blocks)


def create_networks():
    """Yields a label and a network."""
    from keras_cycle import networks

    tiny = networks.ARCHITECTURES["tiny"]
    variants = [
        *[(name, preset, IMAGE) for name, preset in networks.ARCHITECTURES.items()],
        *[("tiny", tiny, shape) for shape in (VECTOR, SIGNAL, VOLUME)],
        ("unnormalized", dataclasses.replace(tiny, normalization=None), IMAGE),
    ]
    for name, architecture, shape in variants:
        architecture = shrink_architecture(architecture)
        yield f"{name} generator {shape}", networks.generator(shape, shape, 3, architecture)
        yield f"{name} encoder {shape}", networks.encoder(shape, shape, 3, architecture)
        yield f"{name} critic {shape}", networks.critic(shape, shape, architecture)
    size = networks.Size(8, 2)
    for shape in (VECTOR, IMAGE):
        yield f"conditioner {shape}", networks.conditioner(shape, shape, size, features=8)
        yield f"refiner {shape}", networks.refiner(shape, size, 2, timed=True)


def measure_compilation_errors(network, with_static_batch):
    """Yields a label and the largest gap between compiled and eager, relative to their scale."""
    import tensorflow as tf

    rng = np.random.default_rng(0)
    for weight in network.weights:  # Some start at zero, which would hide their layers.
        weight.assign(rng.standard_normal(weight.shape) / np.sqrt(np.prod(weight.shape[:-1])))
    inputs = [tf.constant(rng.normal(size=(2, *x.shape[1:])), tf.float32) for x in network.inputs]

    def compute_outputs(inputs):
        return network(inputs if len(inputs) > 1 else inputs[0])

    def compute_gradients(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = tf.sin(compute_outputs(inputs))
        gradients = tape.gradient(loss, [*inputs, *network.trainable_weights])
        return tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], 0)

    # Each graph is optimised differently: a gradient's use of a tensor prevents its fusion.
    graphs = {"outputs": (compute_outputs, None), "gradients": (compute_gradients, None)}
    if with_static_batch:
        graphs["static outputs"] = compute_outputs, 2
    for label, (function, batch_size) in graphs.items():
        specs = [tf.TensorSpec((batch_size, *x.shape[1:])) for x in inputs]
        expected, actual = function(inputs), tf.function(function, [specs], autograph=False)(inputs)
        yield label, float(np.abs(actual - expected).max() / np.abs(expected).max())


if __name__ == "__main__":
    errors = {
        f"{name}: {label}": error
        for name, network in create_networks()
        for label, error in measure_compilation_errors(network, name.startswith("tiny"))
    }
    print(json.dumps(errors))
