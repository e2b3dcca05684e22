"""`BatchKLDivergence` under stock `fit` on two replicas of `MirroredStrategy`.

TensorFlow's devices are fixed once it has started, so the test runs this file as a script.
"""

import json
import os
import subprocess
import sys

import numpy as np
from scipy import special

# The two halves have different means, so per-replica moments would give another loss.
INPUTS = np.sort(np.random.default_rng(0).normal(1, 2, (8, 1)), axis=0).astype("float32")


def compute_expected_step(inputs):
    """Returns the loss of the latents `gain * inputs` at a gain of 1, and the updated gain."""
    second_moment, count = np.square(inputs).mean(), len(inputs)
    offset = (np.log(count / 2) - special.digamma((count - 1) / 2)) / 2
    return (second_moment - 1) / 2 - np.log(inputs.std()) - offset, 2 - second_moment


def test_two_replicas_weigh_batch_kl_as_one_device_does():
    environment = os.environ | {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": ""}
    results = json.loads(subprocess.check_output([sys.executable, __file__], env=environment))
    np.testing.assert_allclose(results["loss"], compute_expected_step(INPUTS), rtol=1e-4)
    shard_steps = [compute_expected_step(shard) for shard in np.split(INPUTS, 2)]
    np.testing.assert_allclose(results["regularizer"], np.mean(shard_steps, axis=0), rtol=1e-4)


def train_one_step(usage):
    """Returns the logged loss and the updated gain."""
    import keras

    import keras_cycle as kc

    loss = kc.losses.BatchKLDivergence(subtract_expected=True)
    regularizer = loss if usage == "regularizer" else None
    layer = keras.layers.Dense(1, None, False, "ones", activity_regularizer=regularizer)
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(1.0), None if regularizer else loss)
    logs = model.fit(INPUTS, INPUTS, batch_size=8, shuffle=False, verbose=0).history
    return logs["loss"][0], layer.kernel.numpy().item()


if __name__ == "__main__":
    import tensorflow as tf

    devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        print(json.dumps({usage: train_one_step(usage) for usage in ("loss", "regularizer")}))
