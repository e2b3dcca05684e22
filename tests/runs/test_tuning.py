import json

import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle import cli
from keras_cycle.runs.tuning import job, scheduler

pytestmark = pytest.mark.usefixtures("fast_training")
RECIPE = '''
import keras_cycle as kc
from keras_cycle_recipes.cvae import ConditionalVAE


class Unstable(ConditionalVAE):
    """Diverges."""

    name = "unstable"
    learning_rate: float = kc.setting(1e30, "Far too high.", search=(1e29, 1e31))
'''


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    measurements, targets = np.random.default_rng(0).normal(size=(2, 80, 2))
    np.savez(directory / "pairs.npz", measurements=measurements, targets=targets)
    (directory / "unstable.py").write_text(RECIPE)
    return directory


def run_tune(inputs, out, *flags, trials=3):
    data = ["--data", str(inputs / "pairs.npz"), "--preset", "tiny", "--out", str(out)]
    return cli.main(["tune", *data, "--trials", str(trials), *flags])


def read_trials(out):
    return [json.loads(path.read_text()) for path in sorted(out.glob("trials/*/trial.json"))]


def test_best_trial_is_exported_as_a_run_and_a_diverged_trial_is_listed(inputs, tmp_path, capsys):
    recipes = ["--recipe", str(inputs / "unstable.py"), "--recipe", "cgan", "--recipe", "cvae"]
    assert run_tune(inputs, tmp_path, *recipes, "--set", "sigma=0.3") == 0

    diverged, *others = read_trials(tmp_path)
    assert diverged["error"].startswith("Training diverged: ")
    best, second = sorted(others, key=lambda trial: trial["scores"]["crps"])
    stdout = capsys.readouterr().out
    assert "Running Trial" not in stdout
    rows = stdout.splitlines()[-3:]
    assert [row.split()[1] for row in rows] == [best["name"], second["name"], "01"]
    assert "failed" in rows[-1]
    assert f"± {best['standard_errors']['crps']:#.2g} " in rows[0]
    assert f" {kc.load(tmp_path).count_params():,} " in rows[0]
    assert json.loads((tmp_path / "trials/03/run.json").read_text())["settings"]["sigma"] == 0.3

    best_directory = tmp_path / "trials" / best["name"]
    for name in ("model.keras", "run.json"):
        assert (tmp_path / name).read_bytes() == (best_directory / name).read_bytes()
    assert kc.load(tmp_path).sample(np.zeros((1, 2))).shape == (1, 32, 2)
    assert "verdict" in json.loads((tmp_path / "audit.json").read_text())
    assert len(list(tmp_path.glob("trials/*/tensorboard/*.hparams"))) == 3
    assert not list(tmp_path.glob("trials/*/held_out.npz"))


def test_interrupted_search_matches_an_uninterrupted_one(inputs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(scheduler, "_RANDOM_TRIAL_COUNT", 2)  # So the third is Bayesian.
    flags = ["--recipe", "cvae", "--audit_cases", "0"]
    assert run_tune(inputs, tmp_path / "uninterrupted", *flags) == 0
    log_directory = tmp_path / "interrupted" / "tensorboard"
    users_logs = {log_directory / f"{path}events.out.tfevents.1.latent" for path in ("", "train/")}
    for path in users_logs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert run_tune(inputs, tmp_path / "interrupted", *flags, trials=1) == 0
    first = tmp_path / "interrupted/trials/01/model.keras"
    modification_time = first.stat().st_mtime_ns

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(job, "compute_validation_scores", interrupt)
        assert run_tune(inputs, tmp_path / "interrupted", *flags) == 130
    assert run_tune(inputs, tmp_path / "interrupted", *flags) == 0

    trials = read_trials(tmp_path / "uninterrupted")
    assert read_trials(tmp_path / "interrupted") == trials
    assert "warning" not in capsys.readouterr().err
    assert len({trial["scores"]["crps"] for trial in trials}) == 3
    assert first.stat().st_mtime_ns == modification_time

    # A new best trial's events replace those exported before, and the user's own are kept.
    worst = max(trials, key=lambda trial: trial["scores"]["crps"])
    worst["scores"]["crps"] = 0.0
    directory = tmp_path / "interrupted/trials" / worst["name"]
    (directory / "trial.json").write_text(json.dumps(worst))
    assert run_tune(inputs, tmp_path / "interrupted", *flags) == 0
    best_logs = (directory / "tensorboard").rglob("*.latent")
    exported_logs = set(log_directory.rglob("events.*"))
    assert users_logs <= exported_logs
    assert {path.name for path in exported_logs - users_logs} == {path.name for path in best_logs}


def test_user_errors_print_one_line_and_change_no_file(inputs, tmp_path, capsys):
    def get_error_line(out, *flags, **options):
        assert run_tune(inputs, out, *flags, **options) == 1
        return capsys.readouterr().err.splitlines()[-1]

    unstable = ["--recipe", str(inputs / "unstable.py")]
    assert "Every trial failed" in get_error_line(tmp_path / "search", *unstable, trials=1)
    assert "different command" in get_error_line(tmp_path / "search", "--recipe", "cvae")
    (tmp_path / "search/trials/01/trial.json").write_text('{"name": "01"}')
    assert "01/trial.json is damaged" in get_error_line(tmp_path / "search", *unstable, trials=1)
    assert "Did you mean sigma?" in get_error_line(
        tmp_path / "new", "--recipe=cvae", "--set=sigm=1"
    )
    assert "each of them once" in get_error_line(tmp_path / "new", "--recipe=gan", "--recipe=gan")
    assert "at least 2" in get_error_line(
        tmp_path / "new", "--recipe=gan", "--recipe=vae", trials=1
    )
    assert not (tmp_path / "new").exists()
    (tmp_path / "run.json").write_text("{}")
    assert "already holds a training run" in get_error_line(tmp_path, "--recipe", "cvae")
    assert (tmp_path / "run.json").read_text() == "{}"
