"""Models, runs and searches stored by earlier releases give the same draws, and resume."""

import json
import re
import tarfile
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle import cli

FIXTURES = Path(__file__).parent / "fixtures"
MODEL_NAMES = [
    *["flow-matching", "invertible", "calibrated-cycle", "cvae", "scalar", "pix2pix"],
    *["own-networks", "two-cycle"],
]
REGISTERED_CLASS_COUNT = 36
TRAIN_COMMAND = (
    "train --data frames.npy --operator downsample:2,noise=0.1 --patch 8 --preset tiny "
    "--set batch_size=16 --epochs 2 --audit_cases 4 --out unfinished-run"
)
TUNE_COMMAND = "tune --data vectors.npz --recipe cvae --preset tiny --audit_cases 2 --out search"

pytestmark = pytest.mark.filterwarnings("ignore:.*(unfinished|not calibrated)")


@pytest.fixture(autouse=True)
def extract_fixtures(tmp_path, monkeypatch):
    with tarfile.open(FIXTURES / "version-0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def get_flat_weights(model):
    return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])


def assert_expected_outputs(model, name):
    expected = np.load(f"{name}.npz")
    measurements, targets = expected["measurements"][:3], expected["targets"][:3]
    draws = model.sample(measurements, 2, seed=0)
    np.testing.assert_allclose(draws, expected["draws"], rtol=1e-5, atol=2e-4)
    if "latents" in expected:
        latents = model.encode(measurements, targets)
        np.testing.assert_allclose(latents, expected["latents"], atol=2e-4)


def assert_expected_final_weights(model, initial_weights, name):
    expected = np.load(f"{name}.npz")["final_weights"]
    largest_change = np.abs(expected - initial_weights).max()
    assert largest_change > 1e-3
    np.testing.assert_allclose(get_flat_weights(model), expected, atol=0.01 * largest_change)


def test_fixtures_cover_every_class_that_version_0_2_0_registered():
    configs = "".join(
        zipfile.ZipFile(path).read("config.json").decode() for path in Path().rglob("*.keras")
    )
    names = set(re.findall(r"keras_cycle>\w+", configs))
    assert re.search(
        '"reach": (?!null)', configs
    )  # A frame creates its `Unclip` layer from this entry.
    names.add("keras_cycle>Unclip")
    assert len(names) == REGISTERED_CLASS_COUNT
    assert kc.CycleModel
    assert all(keras.saving.get_registered_object(name) for name in names)


@pytest.mark.backend
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_stored_model_gives_the_same_draws_and_latents(name):
    assert_expected_outputs(kc.load(f"{name}.keras"), name)


@pytest.mark.backend
def test_stored_components_give_the_same_outputs():
    expected = np.load("plain.npz")
    outputs = keras.ops.convert_to_numpy(kc.load("plain.keras")(expected["inputs"]))
    np.testing.assert_allclose(outputs, expected["outputs"], atol=1e-4)


def test_checkpoint_inside_the_critic_loop_resumes_to_the_same_weights():
    model, arrays = kc.load("two-cycle.keras"), np.load("two-cycle.npz")
    assert model.position.step == 4  # One generator, one encoder and two critic updates.
    initial_weights = get_flat_weights(model)
    model.fit(
        arrays["measurements"],
        arrays["targets"],
        batch_size=4,
        epochs=2,
        initial_epoch=model.position.epoch,
        validation_split=0.25,
        verbose=0,
    )
    assert_expected_final_weights(model, initial_weights, "two-cycle")


def test_unfinished_run_resumes_to_the_same_weights():
    checkpoint = kc.load("unfinished-run")
    assert_expected_outputs(checkpoint, "unfinished-run")
    held_out_targets = np.load("unfinished-run/held_out.npz")["targets"]
    assert cli.main(TRAIN_COMMAND.split()) == 0
    model = kc.load("unfinished-run")
    assert_expected_final_weights(model, get_flat_weights(checkpoint), "unfinished-run")
    np.testing.assert_array_equal(
        np.load("unfinished-run/held_out.npz")["targets"], held_out_targets
    )


def test_search_opens_and_extends_without_repeating_a_trial():
    assert_expected_outputs(kc.load("search"), "search")
    trials = {path: path.read_bytes() for path in Path("search/trials").glob("*/*.*")}
    assert cli.main([*TUNE_COMMAND.split(), "--trials", "3"]) == 0
    assert {path: path.read_bytes() for path in trials} == trials
    assert json.loads(Path("search/trials/03/trial.json").read_text())["scores"]["crps"] > 0


@pytest.mark.backend
def test_run_of_version_0_1_0_gives_the_same_draws():
    run = FIXTURES / "version-0.1.0"
    draws = kc.load(run).sample(np.load(run / "held_out.npz")["measurements"], 2, seed=0)
    np.testing.assert_allclose(draws, np.load(run / "expected_draws.npy"), rtol=1e-4)
