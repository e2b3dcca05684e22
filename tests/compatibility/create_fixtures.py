"""Stores models, runs and a search with the installed release, for later releases to open.

    TF_ENABLE_ONEDNN_OPTS=0 python tests/compatibility/create_fixtures.py

Run it once for each release that changes a stored format. It writes
fixtures/version-VERSION.tar.xz, and never replaces one. Version 0.2.0 is commit de3e503.
"""

import contextlib
import shutil
import signal
import tarfile
import tempfile
from pathlib import Path

import keras
import numpy as np

import keras_cycle as kc
from keras_cycle import cli

RNG = np.random.default_rng(0)
IMAGES = np.maximum(RNG.normal(3, 2, (24, 4, 4, 1)), 0).astype("float32")
VECTORS = RNG.normal(size=(24, 3)).astype("float32")
# Neighbouring frames are correlated, and large enough to be cut into patches.
FRAMES = (100 + 0.3 * RNG.normal(size=(12, 1, 1)) + RNG.normal(size=(12, 12, 12))).cumsum(axis=0)
OPERATORS = {
    "flow-matching": kc.operators.Downsample(2),
    "invertible": kc.operators.Mask(np.arange(16).reshape(4, 4) % 3 > 0),
    "calibrated-cycle": kc.operators.Matrix(RNG.normal(size=(5, 16))),
    "two-cycle": kc.operators.Downsample(2),
}
FIT_OPTIONS = {"batch_size": 4, "epochs": 2, "validation_split": 0.25, "verbose": 0}
TRAIN_COMMAND = (
    "train --data frames.npy --operator downsample:2,noise=0.1 --patch 8 --preset tiny "
    "--set batch_size=16 --epochs 2 --audit_cases 4 --out unfinished-run"
)
TUNE_COMMAND = (
    "tune --data vectors.npz --recipe cvae --preset tiny --audit_cases 2 --out search --trials 2"
)


def get_flat_weights(model):
    return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])


def save_expected_outputs(name, model, measurements, targets, **arrays):
    """Stores the inputs, and outputs that do not depend on a backend's random number generator."""
    arrays["draws"] = model.sample(measurements[:3], 2, seed=0)
    if model.has_encoder:
        arrays["latents"] = model.encode(measurements[:3], targets[:3])
    np.savez(f"{name}.npz", measurements=measurements, targets=targets, **arrays)


def save_trained_model(name, recipe, measurements, targets, **options):
    model = kc.build(recipe, measurements, targets, preset="tiny", seed=0, **options)
    model.fit(measurements, targets, batch_size=4, epochs=2, verbose=0)
    model.save(f"{name}.keras")
    save_expected_outputs(name, model, measurements, targets)


def save_recipe_models():
    for recipe in ("flow-matching", "invertible", "calibrated-cycle"):
        operator = OPERATORS[recipe]
        options = {"operator": operator, "bounds": (0, None)}
        save_trained_model(recipe, recipe, operator(IMAGES), IMAGES, **options)
    save_trained_model("cvae", "cvae", VECTORS[:, :2], VECTORS, decoder_noise=True, sigma=1e-6)
    save_trained_model("scalar", "flow-matching", VECTORS[:, 0], VECTORS[:, 1])
    save_trained_model("pix2pix", "pix2pix", IMAGES[..., 0].sum(axis=1), IMAGES[..., 0])


def save_plain_model():
    """A stock Keras model with the classes that no recipe stores in its configuration."""
    keras.utils.set_random_seed(0)
    critic = keras.Sequential(
        [
            keras.Input((4, 4, 1)),
            keras.layers.Conv2D(4, 1),
            kc.layers.GroupedConv2D(4, 3, groups=2),
            kc.layers.NormalizedActivation(),
            keras.layers.Flatten(),
            keras.layers.Dense(1),
        ]
    )
    model = keras.Sequential([keras.Input((4, 4, 1)), kc.layers.InputGradient(critic)])
    model.compile("adam", kc.losses.GradientPenalty())
    model.save("plain.keras")
    np.savez("plain.npz", inputs=IMAGES, outputs=model.predict(IMAGES, verbose=0))


def save_own_networks_model():
    """`CycleModel` on a user's networks, which has the identity `Frame`."""

    def build_network(input_sizes, output_size):
        inputs = [keras.Input((size,)) for size in input_sizes]
        outputs = keras.layers.Dense(output_size)(keras.layers.Concatenate()(inputs))
        return keras.Model(inputs, outputs)

    networks = build_network([2, 4], 3), build_network([2, 3], 4), build_network([2, 3], 1)
    model = kc.CycleModel(*networks, seed=0)
    model.save("own-networks.keras")
    save_expected_outputs("own-networks", model, VECTORS[:, :2], VECTORS)


def save_critic_loop_checkpoint():
    def save_inside_critic_loop(batch, logs):
        if model.position.step == 4:  # After two updates of the critic.
            model.save("two-cycle.keras")

    operator = OPERATORS["two-cycle"]
    pairs = operator(IMAGES), IMAGES
    schedule = {"critic_patience": 2, "critic_max_steps": 4, "critic_validation_batches": 1}
    model = kc.build(
        "two-cycle", *pairs, operator=operator, preset="tiny", seed=0, noise_epochs=9, **schedule
    )
    # With the default epsilon, Adam turns the rounding error of a zero gradient into a full step.
    model.compile(keras.optimizers.Adam(1e-2, epsilon=1e-3))
    saver = keras.callbacks.LambdaCallback(on_train_batch_end=save_inside_critic_loop)
    model.fit(*pairs, callbacks=[saver], **FIT_OPTIONS)
    checkpoint = kc.load("two-cycle.keras")
    save_expected_outputs("two-cycle", checkpoint, *pairs, final_weights=get_flat_weights(model))


def save_unfinished_run():
    def interrupt(batch, logs):
        if batch == 1:
            signal.raise_signal(signal.SIGINT)

    np.save("frames.npy", FRAMES)
    pairs = kc.data.read_pairs("frames.npy", operator=kc.operators.Downsample(2, noise=0.1))
    plan = kc.runs.TrainingPlan(
        preset="tiny", settings={"batch_size": 16}, patch=8, epochs=2, audit_cases=4
    )
    interrupter = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        kc.runs.train(pairs, "unfinished-run", plan, [interrupter])
    checkpoint = kc.load("unfinished-run/model.keras")
    shutil.copytree("unfinished-run", "backup")
    assert cli.main(TRAIN_COMMAND.split()) == 0
    final_weights = get_flat_weights(kc.load("unfinished-run"))
    shutil.rmtree("unfinished-run")
    Path("backup").rename("unfinished-run")
    measurements = pairs.operator(FRAMES, seed=0)
    save_expected_outputs(
        "unfinished-run", checkpoint, measurements, FRAMES, final_weights=final_weights
    )


def save_search():
    np.savez("vectors.npz", measurements=VECTORS[:, :2], targets=VECTORS)
    assert cli.main(TUNE_COMMAND.split()) == 0
    Path("search/report.html").unlink()  # It is large, and no code reads it.
    save_expected_outputs("search", kc.load("search"), VECTORS[:, :2], VECTORS)


def main():
    path = Path(__file__).resolve().parent / "fixtures" / f"version-{kc.__version__}.tar.xz"
    if path.exists():
        raise SystemExit(f"{path} exists, and a fixture is never created twice.")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        save_recipe_models()
        save_plain_model()
        save_own_networks_model()
        save_critic_loop_checkpoint()
        save_unfinished_run()
        save_search()
        with tarfile.open(path, "x:xz") as archive:
            archive.add(".")


if __name__ == "__main__":
    main()
