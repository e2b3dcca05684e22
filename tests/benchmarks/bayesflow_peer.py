# /// script
# requires-python = "==3.13.*"
# dependencies = ["bayesflow", "jax"]
# ///
"""BayesFlow's flow matching with its UNet, on 2x super-resolution: the peer in `quality.py`.

    uv run --script bayesflow_peer.py IMAGES.npz OUT.npz --seed 0

BayesFlow supports Python up to 3.13, so uv gives this script an environment of its own.

IMAGES.npz holds `train` and `test` images in [-1, 1]. The peer models the three Haar detail
channels, so its draws match the measurement. OUT.npz gets `draws`, `training_seconds` and
`draws_per_second`.
"""

import argparse
import importlib.metadata
import os
import time

os.environ["KERAS_BACKEND"] = "jax"

import bayesflow
import jax
import keras
import numpy as np
import scipy.linalg

BATCH_SIZE, NUM_DRAWS, CASES_PER_CALL, DETAIL_SCALE = 64, 32, 10, 0.3
HAAR = scipy.linalg.hadamard(4).astype("float32")


def to_haar(images):
    """Returns the means of the 2 x 2 blocks, and their three scaled details."""
    count, side = len(images), images.shape[1] // 2
    blocks = images.reshape(count, side, 2, side, 2).swapaxes(2, 3).reshape(count, side, side, 4)
    channels = blocks @ HAAR / 4
    return channels[..., :1], channels[..., 1:] / DETAIL_SCALE


def from_haar(means, details):
    count, side = means.shape[:2]
    blocks = np.concatenate([means, details * DETAIL_SCALE], axis=-1) @ HAAR
    return blocks.reshape(count, side, side, 2, 2).swapaxes(2, 3).reshape(count, 2 * side, -1, 1)


def train_flow(images, epochs):
    means, details = to_haar(images)
    flow = bayesflow.networks.FlowMatching(
        subnet=bayesflow.networks.UNet(widths=(32, 48), res_blocks=1, attn_stage=None),
    )
    approximator = bayesflow.ContinuousApproximator(inference_network=flow, standardize=None)
    data = {"inference_variables": details, "inference_conditions": means}
    dataset = bayesflow.OfflineDataset(data, batch_size=BATCH_SIZE, adapter=None)
    schedule = keras.optimizers.schedules.CosineDecay(3e-3, epochs * dataset.num_batches)
    approximator.compile(keras.optimizers.AdamW(schedule, clipnorm=1.0))
    approximator.fit(dataset=dataset, epochs=epochs, verbose=2)
    return flow


def compile_sampler(flow, step_count=8):
    """Returns a midpoint integrator from noise, at time 1, to data, at time 0."""
    step_size = -1 / step_count

    @jax.jit
    def sample(state, means):
        for step in range(step_count):
            start_time = 1 + step * step_size
            midpoint = state + step_size / 2 * flow.velocity(state, start_time, means)
            state += step_size * flow.velocity(midpoint, start_time + step_size / 2, means)
        return state

    return sample


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    print(f"BayesFlow {importlib.metadata.version('bayesflow')}", flush=True)

    keras.utils.set_random_seed(arguments.seed)
    images = np.load(arguments.images)
    start = time.perf_counter()
    sample = compile_sampler(train_flow(images["train"], arguments.epochs))
    training_seconds = time.perf_counter() - start

    means = np.repeat(to_haar(images["test"])[0], NUM_DRAWS, axis=0)
    noise = np.random.default_rng(arguments.seed).standard_normal((*means.shape[:-1], 3), "float32")
    rows = range(0, len(means), CASES_PER_CALL * NUM_DRAWS)[1:]
    batches = list(zip(np.split(noise, rows), np.split(means, rows), strict=True))
    sample(*batches[0]).block_until_ready()
    start = time.perf_counter()
    details = np.concatenate([sample(*batch) for batch in batches])
    draws_per_second = len(details) / (time.perf_counter() - start)

    np.savez(
        arguments.out,
        draws=from_haar(means, details).reshape(-1, NUM_DRAWS, *images["test"].shape[1:]),
        training_seconds=training_seconds,
        draws_per_second=draws_per_second,
    )


if __name__ == "__main__":
    main()
