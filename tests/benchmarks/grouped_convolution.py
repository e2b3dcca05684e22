"""Times a training step through `GroupedConv2D` beside one through `Conv2D(groups=)`.

    KERAS_BACKEND=jax python tests/benchmarks/grouped_convolution.py

Both layers go through stock `compile` and `train_on_batch`, alternately. Prints the minimum time of
each, after the call that compiles.
"""

import time

import keras
import numpy as np

from keras_cycle.layers import GroupedConv2D

# (batch_size, channels, groups): the paper's widest block, and a narrow one at its batch size.
SIZES = [(16, 512, 32), (200, 32, 4)]
SECONDS_PER_SIZE = 6


def create_train_step(layer_class, channels, groups):
    # The first layer makes the step take the gradient of the convolution's input too.
    layers = [keras.layers.PReLU(), layer_class(channels, 4, groups=groups, padding="same")]
    model = keras.Sequential([keras.Input((14, 14, channels)), *layers])
    model.compile("sgd", "mse")
    return model.train_on_batch


def time_step(step, images):
    start = time.perf_counter()
    step(images, images)
    return time.perf_counter() - start


def main():
    for batch_size, channels, groups in SIZES:
        images = np.random.default_rng(0).standard_normal((batch_size, 14, 14, channels), "float32")
        steps = [
            create_train_step(layer, channels, groups)
            for layer in (keras.layers.Conv2D, GroupedConv2D)
        ]
        times = [[time_step(step, images) for step in steps]]
        while np.sum(times[1:]) < SECONDS_PER_SIZE:
            times.append([time_step(step, images) for step in steps])
        stock, ours = 1000 * np.min(times[1:], axis=0)
        print(
            f"{keras.backend.backend():10} {batch_size}x14x14x{channels}, {groups} groups: "
            f"stock {stock:.1f} ms, ours {ours:.1f} ms, {stock / ours:.2f} times faster"
        )


if __name__ == "__main__":
    main()
