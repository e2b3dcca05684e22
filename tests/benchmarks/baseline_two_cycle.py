"""Time one paper-size training cycle written the plain way: Keras layers in TensorFlow graphs.

It has the structure of the paper's released code (a Conv2D per group, a critic call per input,
fakes regenerated for every validation batch) and none of its faults. Prints one JSON line.

    python tests/benchmarks/baseline_two_cycle.py [BATCH_SIZE]
"""

import json
import os
import resource
import statistics
import sys
import time

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import tensorflow as tf
from keras import layers, ops

IMAGE, LATENT = (14, 14, 1), 100


def act(h):
    return layers.LayerNormalization()(layers.LeakyReLU(0.3)(h))


def conv(h, width, size, stride=1):
    return layers.Conv2D(width, size, stride, padding="same")(h)


def trunk(h, blocks):
    for inner, width, groups, *stride in blocks:
        parts = ops.split(act(conv(act(h), inner, 1)), groups, axis=-1)
        branch = ops.concatenate([conv(p, inner // groups, 4, *stride) for p in parts], axis=-1)
        shortcut = conv(h, width, 1, *stride) if stride or h.shape[-1] != width else h
        h = shortcut + conv(act(branch), width, 1)
    return act(h)


def head(h, widths):
    h = layers.Flatten()(h)
    for width in widths[:-1]:
        h = act(layers.Dense(width)(h))
    return layers.Dense(widths[-1])(h)


def networks():
    x, y, z = keras.Input(IMAGE), keras.Input(IMAGE), keras.Input((LATENT,))
    wide, taper = [(512, 512, 32)] * 3, [(512, 256, 16), (256, 128, 8)]
    tiled = layers.Reshape((14, 14, LATENT))(layers.RepeatVector(14 * 14)(z))
    g = ops.concatenate([conv(tiled, 256, 4), conv(y, 256, 4)], axis=-1)
    g = trunk(g, [*wide, taper[0], *[(256, 256, 16)] * 2, taper[1], (128, 64, 4), (64, 32, 2)])
    e = conv(x, 512, 4) + conv(y, 512, 4)
    e = trunk(e, [(512, 512, 64), wide[0], (512, 512, 32, 2), *taper, (256, 32, 2)])
    c = trunk(conv(x, 512, 4), [*wide, *taper, (128, 8, 1)])
    return (
        keras.Model([y, z], ops.tanh(conv(g, 1, 3))),
        keras.Model([y, x], head(e, [2 * LATENT, LATENT])),
        keras.Model(x, head(c, [96, 24, 1])),
    )


G, E, C = networks()


def l1(value):
    return ops.mean(ops.abs(value))


def batch_kl(z):
    mean, variance = ops.moments(z, [0])
    return ops.mean(mean**2 + variance - 1 - ops.log(variance)) / 2


def generator_loss(y, x, z):
    fakes = G([y, z]), G([y, E([y, x])])
    return l1(x - fakes[1]) + sum(10 * l1(ops.average_pool(f, 2)) - ops.mean(C(f)) for f in fakes)


def encoder_loss(y, x, z):
    cycled = E([y, G([y, z])])
    return 10 * l1(z - cycled) + batch_kl(cycled) + batch_kl(E([y, x]))


def critic_loss(y, x, z):
    loss = -ops.mean(C(x))
    for fake in G([y, z]), G([y, E([y, x])]):
        mixed = fake + tf.random.uniform((len(x), 1, 1, 1)) * (x - fake)
        (slope,) = tf.gradients(C(mixed), mixed)
        loss += ops.mean(C(fake)) / 2 + 10 * ops.mean(
            (tf.norm(ops.reshape(slope, (len(x), -1)), axis=1) - 1) ** 2
        )
    return loss


def update(network, loss):
    optimizer = keras.optimizers.Adam()

    def step(*batch):
        with tf.GradientTape() as tape:
            value = loss(*batch)
        optimizer.apply(
            tape.gradient(value, network.trainable_variables), network.trainable_variables
        )
        return value

    return step


def timed(function, *batch):
    """Seconds for the first call, and the median of the next three."""
    compiled, seconds = tf.function(function), []
    for _ in range(4):
        start = time.perf_counter()
        compiled(*batch).numpy()
        seconds.append(time.perf_counter() - start)
    return seconds[0], statistics.median(seconds[1:])


def main(size):
    batch = [tf.random.normal((size, *shape)) for shape in (IMAGE, IMAGE, (LATENT,))]
    steps = update(G, generator_loss), update(E, encoder_loss), update(C, critic_loss), critic_loss
    first, (g, e, c, validation) = zip(*(timed(step, *batch) for step in steps), strict=True)
    cycle = g + e + 6 * (c + 5 * validation)
    print(
        json.dumps(
            {
                "parameters": [network.count_params() for network in (G, E, C)],
                "first_calls_s": round(sum(first), 1),
                "fixed_cycle_s": round(g + e + 5 * c, 2),
                "patience_cycle_s": round(cycle, 2),
                "first_cycle_s": round(cycle + sum(first) - (g + e + c + validation), 1),
                "peak_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 1),
            }
        )
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 16)
