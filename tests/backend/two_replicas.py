"""Trains alone and then on two replicas, and writes the outcomes to the working directory.

test_replicas.py runs it, on torch in two processes.
"""

import json
import os
from pathlib import Path

import keras
import numpy as np

import keras_cycle as kc
from keras_cycle import backend, cli

RANK = int(os.environ.get("RANK", 0))
RNG = np.random.default_rng(0)
# Each epoch ends in an uneven batch: one of a single case, which leaves a replica empty.
VECTORS = RNG.normal(size=(25, 3)).astype("float32")
IMAGES = RNG.normal(size=(13, 4, 4, 1)).astype("float32")


def two_cycle(seed):
    pairs = VECTORS[:, :2], VECTORS
    schedule = {"critic_patience": 1, "critic_validation_batches": 1, "noise_epochs": 9}
    model = kc.build("two-cycle", *pairs, preset="tiny", seed=seed, batch_size=6, **schedule)
    # Adam would turn the rounding of a gradient that is zero into a whole step.
    # The long steps soon exhaust the critic's patience.
    model.compile(keras.optimizers.SGD(0.2, momentum=0.5, global_clipnorm=1.0))
    return model, pairs, {"validation_data": [part[:6] for part in pairs], "validation_freq": 3}


def flow_matching(seed):
    operator = kc.operators.Downsample(2)
    pairs = operator(IMAGES), IMAGES
    model = kc.build("flow-matching", *pairs, operator=operator, preset="tiny", seed=seed)
    # On JAX, the steps then run in a compiled loop on both devices.
    model.compile(
        model.optimizer,
        steps_per_execution=2 if backend.get_replicas() != backend.Replicas() else 1,
    )
    return model, pairs, {"batch_size": 8}


def train(make, name, seed=0):
    model, pairs, options = make(seed)
    before = np.concatenate([weight.ravel() for weight in model.get_weights()])
    log = keras.callbacks.CSVLogger(f"{make.__name__}-{name}-{RANK}.csv")
    history = model.fit(*pairs, epochs=2, callbacks=[log], verbose=0, **options).history
    after = np.concatenate([weight.ravel() for weight in model.get_weights()])
    outcome = {"before": before.tolist(), "after": after.tolist(), "turns": model.position.turn}
    Path(f"{make.__name__}-{name}-{RANK}.json").write_text(json.dumps(outcome | history))


def get_error_message(action):
    try:
        action()
    except (ValueError, NotImplementedError) as error:
        return str(error)


def use_unsupported_setup():
    """The commonest wrong set-up of each backend."""
    if keras.backend.backend() == "tensorflow":
        model, pairs, _ = flow_matching(0)
        with backend.use_devices(2):
            model.fit(*pairs, verbose=0)
    elif keras.backend.backend() == "jax":
        layouts = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((1, 2), ["b", "m"]))
        with keras.distribution.ModelParallel(layout_map=layouts).scope():
            flow_matching(0)
    else:
        model, pairs, _ = flow_matching(0)
        model.fit(*(part[RANK::2][:6] for part in pairs), verbose=0)


def main():
    if keras.backend.backend() != "torch":
        with backend.use_devices(2):  # Devices must be declared before anything is computed.
            pass
    for recipe in (two_cycle, flow_matching) if RANK == 0 else ():
        train(recipe, "alone")
    if keras.backend.backend() == "torch":
        import torch

        rendezvous = Path("rendezvous").resolve().as_uri()
        torch.distributed.init_process_group("gloo", rendezvous, world_size=2, rank=RANK)
    with backend.use_devices(2):
        if keras.backend.backend() == "jax":
            import jax

            shards = jax.jit(backend.get_replicas().shard_batch)(np.zeros(6)).addressable_shards
            assert [len(shard.data) for shard in shards] == [3, 3]
        else:
            assert backend.get_replicas().count == 2
        if keras.backend.backend() == "tensorflow":
            model, pairs, _ = flow_matching(0)
            model.compile(keras.optimizers.SGD(gradient_accumulation_steps=2))
            assert "slice_size" in get_error_message(lambda: model.fit(*pairs, verbose=0))
        for recipe in (two_cycle, flow_matching):
            train(recipe, "shared", seed=RANK)  # The first process's weights and seed must win.
    Path(f"refusal-{RANK}.txt").write_text(str(get_error_message(use_unsupported_setup)))

    flags = "--data data.npy --operator downsample:2 --preset tiny --audit_cases 0"
    for _ in range(2):  # The second time, there is nothing left to do.
        assert cli.main(["train", *flags.split(), "--devices", "2", "--out", "run"]) == 0


if __name__ == "__main__":
    main()
