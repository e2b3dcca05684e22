"""`--covariates` and `--fill_value`, from `train` to `sample`."""

import contextlib
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from keras_cycle.cli import main
from keras_cycle.operators import Downsample

RNG = np.random.default_rng(0)
IS_LAND = np.add(*np.indices((16, 96))) % 50 < 11
PREVIOUS, TOPOGRAPHY = RNG.normal(size=(12, 16, 96)), RNG.normal(size=(16, 96))
MAPS = np.where(IS_LAND, np.nan, 20 + PREVIOUS + TOPOGRAPHY + RNG.normal(0, 0.1, PREVIOUS.shape))
TRAIN = (
    "train --data maps.npy --operator downsample:2 --covariates previous.npy --covariates "
    "topography.npy --fill_value 0 --preset tiny --out run"
)
SAMPLE = "sample --run run --measurements coarse.npy --num_draws 20 --out draws.npz"


@pytest.fixture(scope="module", autouse=True)
def train_in_directory(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("side_inputs")):
        np.save("maps.npy", np.nan_to_num(MAPS))
        np.save("previous.npy", PREVIOUS)
        np.save("topography.npy", TOPOGRAPHY)
        np.save("coarse.npy", np.nan_to_num(Downsample(2)(MAPS)))
        assert not main(shlex.split(TRAIN))
        yield


def test_run_of_patches_samples_whole_maps_with_its_static_inputs():
    assert not main(shlex.split(f"{SAMPLE} --covariates previous.npy"))
    with np.load("draws.npz") as outputs:
        for name in ("draws", "mean", "std"):
            assert (np.isnan(outputs[name]) == IS_LAND).all()
        assert np.nanstd(outputs["mean"] - MAPS) < 0.4  # With either covariate alone, 0.87.


def test_audit_of_the_run_is_repeatable():
    assert not main(shlex.split("audit --run run --out second"))
    first, second = (json.loads(Path(name, "audit.json").read_text()) for name in ("run", "second"))
    assert first["scores"] == second["scores"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (SAMPLE, "--covariates must give the covariates of training"),
        (f"{SAMPLE} --covariates coarse.npy", "must be a field of 16 x 96"),
        (f"{SAMPLE} --covariates previous.npy --measurements empty.npy", "only missing values"),
        (f"{SAMPLE} --covariates small.npy --measurements crop.npy", "model's static covariate"),
        (TRAIN.replace("previous.npy", "coarse.npy"), "a different command"),
    ],
)
def test_mistake_gets_one_line(command, cause, capsys):
    np.save("empty.npy", np.zeros((12, 8, 48)))
    np.save("small.npy", PREVIOUS[..., :40])
    np.save("crop.npy", Downsample(2)(MAPS[..., :40]))
    assert main(shlex.split(command))
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_audit_of_files_leaves_out_the_fill_value():
    np.save("drawn.npy", MAPS[:, None] + np.float32([-1, 1]).reshape(2, 1, 1))
    files = (
        "--targets maps.npy --draws drawn.npy --measurements coarse.npy --covariates previous.npy"
    )
    assert not main(shlex.split(f"audit {files} --fill_value 0 --out third"))
    scores = json.loads(Path("third/audit.json").read_text())["scores"]
    assert scores["crps"]["value"] == pytest.approx(0, abs=1e-5)  # The fair score: 1 - 2 / 2.
