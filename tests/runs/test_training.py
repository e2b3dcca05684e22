import dataclasses
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_cycle import CycleModel, backend, cli, data, runs
from keras_cycle.operators import Downsample
from keras_cycle.runs import training
from keras_cycle.runs.loading import load_file

PLAN = runs.TrainingPlan(
    preset="tiny", settings={"batch_size": "8"}, epochs=2, audit_cases=0, checkpoint_seconds=0
)


def pairs_of(seed=0, operator=None):
    targets = np.random.default_rng(seed).normal(size=(30, 8, 8))
    return data.pair(data.from_array(targets, "noise"), operator=operator or Downsample(2))


def at_step(step, action):
    """A callback that acts on the model after `step` batches, before they are saved."""

    class Act(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if self.model.position.step == step:
                action(self.model)

    return Act()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_same_weights(first, second):
    for one, other in zip(*(runs.load(run).get_weights() for run in (first, second)), strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    runs.train(pairs_of(), folder, PLAN)
    return folder


def test_killed_runs_resume_to_the_same_weights():
    script = Path(__file__).with_name("kill_and_resume.py")
    eager = os.environ | {"KERAS_BACKEND": "torch"}  # No run then waits for compilation.
    result = subprocess.run(
        [sys.executable, script, "3"], env=eager, capture_output=True, text=True
    )
    assert result.stdout.count("resumed to the same weights") == 3, result.stderr


@pytest.mark.backend
def test_ctrl_c_saves_and_the_same_command_resumes_exactly(tmp_path, unbroken):
    plan = dataclasses.replace(PLAN, checkpoint_seconds=1000)
    ctrl_c = at_step(4, lambda model: signal.raise_signal(signal.SIGINT))
    handler = signal.getsignal(signal.SIGINT)  # A background job's is not Python's default.
    with pytest.raises(KeyboardInterrupt, match="same command to resume"):
        runs.train(pairs_of(), tmp_path, plan, [ctrl_c])
    assert signal.getsignal(signal.SIGINT) is handler
    with pytest.warns(UserWarning, match="unfinished"):
        assert runs.load(tmp_path).position.step == 4
    runs.train(pairs_of(), tmp_path, plan)
    assert_same_weights(tmp_path, unbroken)


@pytest.fixture
def disable_recovery(monkeypatch):
    def build_without_callbacks(job):
        model = build(job)
        model.default_callbacks.clear()
        return model

    build = runs.TrainingJob.build
    monkeypatch.setattr(runs.TrainingJob, "build", build_without_callbacks)


def test_train_exits_with_an_error_when_training_keeps_diverging(tmp_path, capsys):
    values = np.random.default_rng(0).normal(size=(40, 3))
    np.savez(tmp_path / "pairs.npz", targets=values, measurements=values[:, :2])
    flags = "--preset tiny --epochs 30 --set learning_rate=1e30 --set weight_decay=0"
    paths = ["--data", str(tmp_path / "pairs.npz"), "--out", str(tmp_path / "run")]
    assert cli.main(["train", *flags.split(), *paths]) == 1
    assert "error: Training diverged" in capsys.readouterr().err.splitlines()[-1]
    progress = runs.RunFolder(tmp_path / "run").read_progress()
    assert progress is None or not progress.finished


@pytest.mark.usefixtures("disable_recovery")
def test_a_nan_loss_names_its_term_and_keeps_the_last_good_checkpoint(tmp_path):
    def overflow(model):
        for weight in model.generator.trainable_weights:
            weight.assign(np.full(weight.shape, 1e30, "float32"))

    class Overflow(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                overflow(self.model)

    with pytest.raises(FloatingPointError, match=r"the loss term \w+.* turned NaN") as caught:
        runs.train(pairs_of(), tmp_path, PLAN, [Overflow()])
    kept = load_file(tmp_path / "model.keras")
    assert any(term in str(caught.value) for term in kept.table.terms)
    assert kept.position.step == 3
    assert np.isfinite(kept.sample(np.zeros((1, 4, 4)))).all()


@pytest.mark.usefixtures("disable_recovery")
def test_nan_weights_are_never_saved_though_the_loss_is_still_finite(tmp_path):
    def poison(model):
        weight = model.generator.trainable_weights[0]
        weight.assign(np.full(weight.shape, np.nan, "float32"))

    with pytest.raises(FloatingPointError, match="the weights"):
        runs.train(pairs_of(), tmp_path, PLAN, [at_step(2, poison)])
    assert load_file(tmp_path / "model.keras").position.step == 1


def test_a_full_disk_leaves_the_earlier_checkpoint_to_resume_from(tmp_path, unbroken):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = (unbroken / "model.keras").stat().st_size // 2
    fill = at_step(2, lambda model: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])))
    try:
        with pytest.raises(OSError, match=r"model\.keras"):
            runs.train(pairs_of(), tmp_path, PLAN, [fill])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob(".partial*"))
    assert load_file(tmp_path / "model.keras").position.step == 1
    runs.train(pairs_of(), tmp_path, PLAN)
    assert_same_weights(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("pairs", "changes", "cause"),
    [
        (pairs_of(), {"seed": 1}, "seed was 0, not 1"),
        (pairs_of(), {"epochs": 3}, "epochs was 2, not 3"),
        (pairs_of(), {"settings": {"batch_size": 4}}, "batch_size was 8, not 4"),
        (pairs_of(), {"recipe": "cvae"}, "recipe was"),
        (pairs_of(), {"bounds": (-9, 9)}, "bounds was None"),
        (pairs_of(seed=1), {}, "data_sha256.targets was"),
        (pairs_of(operator=Downsample(2, noise=1)), {}, "operator.name was"),
    ],
)
def test_a_different_command_is_refused_and_the_folder_stays_whole(unbroken, pairs, changes, cause):
    before = contents(unbroken)
    with pytest.raises(ValueError, match=f"different command.*{cause}"):
        runs.train(pairs, unbroken, dataclasses.replace(PLAN, **changes))
    assert contents(unbroken) == before


def test_repeating_a_finished_command_changes_nothing(unbroken):
    before = contents(unbroken)
    runs.train(pairs_of(), unbroken, PLAN)
    assert contents(unbroken) == before


def test_someone_elses_model_is_not_overwritten(tmp_path):
    (tmp_path / "model.keras").write_text("precious")
    with pytest.raises(ValueError, match=r"already holds model\.keras"):
        runs.train(pairs_of(), tmp_path, PLAN)
    assert list(contents(tmp_path).values()) == [b"precious"]


def test_two_processes_cannot_train_in_one_folder(unbroken):
    with (
        runs.RunFolder(unbroken).acquire_directory({}, {}),
        pytest.raises(ValueError, match="Another process"),
    ):
        runs.train(pairs_of(), unbroken, PLAN)


def test_time_spent_before_an_interruption_counts_against_the_minutes(tmp_path, monkeypatch):
    def ctrl_c_after_forty_minutes(model):
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 40 * 60)
        signal.raise_signal(signal.SIGINT)

    plan, budgets = dataclasses.replace(PLAN, epochs=None, minutes=100), []
    with pytest.raises(KeyboardInterrupt):
        runs.train(pairs_of(), tmp_path, plan, [at_step(1, ctrl_c_after_forty_minutes)])
    monkeypatch.setattr(CycleModel, "fit", lambda *_, minutes, **__: budgets.append(minutes))
    runs.train(pairs_of(), tmp_path, plan)
    assert 55 < budgets[0] < 60


def test_with_no_budget_small_data_gets_enough_steps_under_a_time_cap():
    job = runs.TrainingJob(pairs_of(), runs.TrainingPlan())
    assert job.epochs * job.steps_per_epoch >= training.DEFAULT_STEPS
    assert job.minutes == training.DEFAULT_MINUTES
    tiny = runs.TrainingJob(pairs_of(), runs.TrainingPlan(preset="tiny"))
    assert (tiny.epochs, tiny.minutes) == (tiny.recipe.configure("tiny").epochs, None)


def test_the_record_names_settings_seed_and_versions(unbroken):
    record = json.loads((unbroken / "run.json").read_text())
    assert (record["format_version"], record["seed"], record["pool"]) == (2, 0, 1)
    assert record["settings"]["batch_size"] == 8
    assert record["versions"]["keras"] == keras.__version__
    assert (record["backend"], record["device"]) == (keras.backend.backend(), "cpu")


def test_train_prints_the_device_and_warns_of_an_unused_gpu(unbroken, monkeypatch, capsys):
    device = {"backend": "jax", "device": "cpu", "unused_gpu": "Some GPU"}
    monkeypatch.setattr(backend, "describe_device", lambda: device)
    with pytest.warns(UserWarning, match="Some GPU is present.*jax-cuda"):
        runs.train(pairs_of(), unbroken, PLAN)
    assert "Backend jax, on cpu." in capsys.readouterr().out


def test_tensorboard_reads_each_epochs_losses(unbroken):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(unbroken / "tensorboard" / "validation")).Reload()
    assert [event.step for event in events.Scalars("2_losses/loss")] == [1, 2]


def test_a_run_resumes_in_slices_but_not_in_another_precision(tmp_path, unbroken):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    record = json.loads((folder / "run.json").read_text())
    del record["precision"]  # As version 0.1 wrote it.
    (folder / "run.json").write_text(json.dumps(record))
    runs.train(pairs_of(), folder, dataclasses.replace(PLAN, slice_size=2, precision="float32"))
    assert_same_weights(folder, unbroken)
    with pytest.raises(ValueError, match="precision was None, not mixed_bfloat16"):
        runs.train(pairs_of(), folder, dataclasses.replace(PLAN, precision="mixed_bfloat16"))
