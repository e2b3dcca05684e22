import json
import logging
import shlex
import subprocess
import sys

import numpy as np
import pytest

from keras_cycle import callbacks, data, registry
from keras_cycle.cli import main
from keras_cycle.cli.commands import recipes as recipes_command
from keras_cycle.diagnostics.report import page

TRAIN = "train --data t.npy --operator downsample:2 --preset tiny --out run"
AUDIT = "audit --targets a.npz --measurements a.npz --draws a.npz"


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    measurements, targets = data.problems.GaussianField().simulate(40, seed=0)
    np.save("t.npy", targets)
    np.save("m.npy", measurements)


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    """The tests that start a process render real pages and TensorBoard plots."""
    monkeypatch.setattr(callbacks.LatentStatistics, "_log_summaries", lambda self: None)
    monkeypatch.setattr(page, "render_page", lambda fields: "")


def run_in_subprocess(command):
    """Returns the result, whose output ends with the heavy modules that the command loaded."""
    script = (
        "import sys; from keras_cycle.cli import main; status = main(); "
        "print(sorted({'keras', 'numpy'} & set(sys.modules))); sys.exit(status)"
    )
    arguments = [sys.executable, "-c", script, *shlex.split(command)]
    return subprocess.run(arguments, capture_output=True, text=True)


@pytest.mark.parametrize("command", ["--help", "train --help", "audit -h"])
def test_help_imports_neither_keras_nor_numpy(command):
    result = run_in_subprocess(command)
    assert result.returncode == 0 and "Usage: keras-cycle" in result.stdout
    assert result.stdout.endswith("[]\n")


def test_package_runs_as_a_module():
    assert b"train" in subprocess.check_output([sys.executable, "-m", "keras_cycle"])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("trian", "Did you mean train?"),
        ("train --data t.npy", "needs --out"),
        ("train --data t.npy --out run", "--measurements, or an --operator"),
        (f"{TRAIN} --epoch 1", "Did you mean --epochs?"),
        (f"{TRAIN} --epochs one", "--epochs=one"),
        (f"{TRAIN} stray", "'stray'"),
        (f"{TRAIN} --epochs 1 --minutes 1", "--epochs or --minutes"),
        (f"{TRAIN} --minutes 0", "positive"),
        (f"{TRAIN} --data absent.npy", "absent.npy does not exist"),
        (f"{TRAIN} --bounds 1", "LOW,HIGH"),
        (f"{TRAIN} --bounds -0.1,0.1", "within the bounds -0.1,0.1"),
        (f"{TRAIN} --set batch_size", "NAME=VALUE"),
        (f"{TRAIN} --set batch_sise=3", "batch_size"),
        (f"{TRAIN} --set batch_size=0", "batch_size"),
        (f"{TRAIN} --recipe two-cycel", "two-cycle"),
        (f"{TRAIN} --preset huge", "huge"),
        (f"{TRAIN} --out t.npy", "must be a folder"),
        ("sample --run run --measurements m.npy --out a.npz", "run does not exist"),
        ("sample --run run --measurements absent --out a.npz", "absent does not exist"),
        ("sample --run run --measurements m.npy --out a.npy", ".npz file or a"),
        ("audit", "either --run"),
        ("audit --run run --axes X", "uses its model's axes"),
        ("audit --targets t.npy --draws t.npy --measurements m.npy --out run", "draws"),
    ],
)
def test_user_error_prints_one_line_and_writes_nothing(command, cause, capsys, tmp_path):
    assert main(shlex.split(command)) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.npy", "t.npy"]


@pytest.mark.backend
def test_train_is_quiet_and_writes_a_complete_run_directory(tmp_path):
    command = [sys.executable, "-m", "keras_cycle", *TRAIN.split(), "--epochs", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "100%" in result.stdout
    expected = {"model.keras", "run.json", "tensorboard", "report.html", "audit.json"}
    assert expected <= {file.name for file in (tmp_path / "run").iterdir()}


def test_paired_vectors_go_from_train_to_sample_to_both_audits(tmp_path):
    np.savez(
        "pairs.npz",
        **{"targets": np.load("t.npy")[:, 0, :, 0], "measurements": np.load("m.npy")[:, 0, :, 0]},
    )
    for command in (
        "train --data pairs.npz --preset tiny --epochs 1 --bounds -2,2 --out run",
        "sample --run run --measurements pairs.npz --num-draws 5 --seed 1 --out new/draws.npz",
        "audit --targets pairs.npz --measurements pairs.npz --draws new/draws.npz --out new",
        "audit --run run --out again",
    ):
        assert main(shlex.split(command)) == 0
    draws = np.load("new/draws.npz")["draws"]
    assert draws.shape == (40, 5, 8) and abs(draws).max() <= 2
    first, again = (json.loads((tmp_path / f / "audit.json").read_text()) for f in ("run", "again"))
    assert first == again
    assert "steganography_probe" not in first["latent"]["scores"]


def test_users_operator_trains_and_is_not_run_again_by_the_audit(tmp_path):
    (tmp_path / "own.py").write_text(
        "from keras_cycle.operators import Operator\n"
        "open('runs.log', 'a').write('x')\n"
        "class Square(Operator):\n"
        "    def forward(self, targets):\n"
        "        return targets**2\n"
    )
    assert (
        main(shlex.split(f"{TRAIN} --operator own.py,noise=0.1 --recipe pix2pix --epochs 1")) == 0
    )
    assert main(["audit", "--run", "run"]) == 0
    assert (tmp_path / "runs.log").read_text() == "x"


def test_auditing_files_starts_no_backend_and_fails_the_prior(tmp_path):
    problem = data.problems.GaussianField()
    measurements, targets = problem.simulate(300, seed=0)
    np.savez("all.npz", targets=targets, measurements=measurements)
    np.save("d.npy", problem.simulate(300 * 16, seed=1)[1].reshape(300, 16, 8, 8, 1))
    result = run_in_subprocess(
        "audit --targets all.npz --measurements all.npz --draws d.npy --out a"
    )
    assert result.stdout.endswith("['numpy']\n"), result.stderr
    assert json.loads((tmp_path / "a" / "audit.json").read_text())["verdict"] == "fail"


@pytest.mark.parametrize("shape", [(300, 16), (300, 16, 1)])
def test_draws_of_scalars_are_audited_from_files(tmp_path, shape):
    rng = np.random.default_rng(0)
    targets, measurements = rng.normal(size=(2, 300))
    np.savez("a.npz", targets=targets, measurements=measurements, draws=np.zeros(shape))
    np.save("b.npy", targets + 0.25)
    assert main(shlex.split(f"{AUDIT} --baseline b.npy --out a")) == 0
    summary = json.loads((tmp_path / "a" / "audit.json").read_text())
    assert summary["scores"]["crps"]["value"] == pytest.approx(abs(targets).mean())
    assert summary["baselines"][0]["rmse"]["value"] == pytest.approx(0.25)


def test_audit_of_files_uses_the_stated_axes(tmp_path):
    members = np.random.default_rng(0).normal(size=(12, 5, 16))
    measurements = members[:, 0].reshape(12, 4, 4).mean(-1)
    np.savez("a.npz", targets=members[:, 0], draws=members[:, 1:], measurements=measurements)
    assert main(shlex.split(f"{AUDIT} --axes X --operator downsample:4 --out a")) == 0
    summary = json.loads((tmp_path / "a" / "audit.json").read_text())
    assert "correlation along axis 0" in [test["statistic"] for test in summary["tests"]]
    assert summary["scores"]["target_misfit"]["value"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("record_name", ["run.json", "search.json"])
@pytest.mark.parametrize("command", [AUDIT, "audit --run other"])
def test_audit_does_not_replace_another_runs_report(tmp_path, capsys, command, record_name):
    np.savez("a.npz", targets=[0, 1], draws=[[0, 1, 2], [1, 2, 3]], measurements=[0, 1])
    for path in tmp_path / "run" / record_name, tmp_path / "other" / "run.json":
        path.parent.mkdir()
        path.write_text('{"format_version": 1}')
    (tmp_path / "run" / "report.html").write_text("original")
    assert main(shlex.split(f"{command} --out run")) == 1
    assert "report would be replaced" in capsys.readouterr().err
    assert (tmp_path / "run" / "report.html").read_text() == "original"


@pytest.mark.parametrize("library", ["tifffile", "imagecodecs"])
@pytest.mark.parametrize("fails", [False, True])
def test_decoder_log_is_printed_once_unless_an_error_follows(monkeypatch, capsys, library, fails):
    def read_damaged_file(values):
        for _ in range(2):
            logging.getLogger(library).warning("%d strips are missing", 3)
        if fails:
            raise ValueError("The file is truncated.")

    monkeypatch.setattr(recipes_command, "run", read_damaged_file)
    assert main(["recipes"]) == fails
    line = "error: The file is truncated." if fails else f"warning: {library}: 3 strips are missing"
    assert capsys.readouterr().err == f"keras-cycle: {line}\n"


def test_recipes_lists_every_recipe_and_its_settings(capsys):
    assert main(["recipes"]) == 0
    listing = capsys.readouterr().out
    for name, recipe in registry.recipes().items():
        assert name in listing and all(setting in listing for setting in recipe.get_settings())
