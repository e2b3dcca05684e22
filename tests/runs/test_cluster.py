"""Searches over a chief and workers, all on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle import cli
from keras_cycle.runs.tuning import cluster
from keras_cycle.runs.tuning.scheduler import TrialScheduler
from keras_cycle.runs.tuning.search_space import SearchSpace
from keras_cycle.runs.tuning.trials import TrialStore

# The first two trials wait for each other, so each worker must take one.
RECIPE = '''
import os, pathlib, time

from keras_cycle.callbacks import LatentStatistics
from keras_cycle.diagnostics.report import page
from keras_cycle_recipes.cvae import ConditionalVAE

# As `fast_training` does: plots take longer than these trials.
LatentStatistics._log_summaries = lambda self: None
page.render_page = lambda fields: ""


class Synchronized(ConditionalVAE):
    """Waits until two workers have started to build."""

    name = "synchronized"

    def build(self, task):
        pathlib.Path(os.environ["KERASTUNER_TUNER_ID"] + ".built").touch()
        while len(list(pathlib.Path().glob("*.built"))) < 2:
            time.sleep(0.1)
        return super().build(task)
'''
TUNE = ["tune", "--data", "pairs.npz", "--preset", "tiny", "--trials", "3"]


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    measurements, targets = np.random.default_rng(0).normal(size=(2, 80, 2))
    np.savez("pairs.npz", measurements=measurements, targets=targets)
    Path("synchronized.py").write_text(RECIPE)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def start_process(port):
    processes = []

    def start_process(name):
        variables = {"KERASTUNER_TUNER_ID": name, "KERASTUNER_ORACLE_PORT": str(port)}
        variables["KERAS_BACKEND"] = "torch"  # It has no compilation to wait for.
        variables["OMP_NUM_THREADS"] = "1"  # Three processes share the cores.
        command = [
            sys.executable,
            "-m",
            "keras_cycle",
            *TUNE,
            "--recipe=synchronized.py",
            "--out=out",
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, env=os.environ | variables, **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()


def create_scheduler(trial_count=3):
    store = TrialStore(Path("out"))
    space = SearchSpace(["cvae"], "tiny", {})
    return TrialScheduler(space, store, trial_count, "crps", 0, "oracle"), store


def finish_trial(store, number):
    trial = store.read(number)
    trial.scores = {"crps": 1 / number}
    store.write(trial)


def get_listening_addresses(port):
    """Returns the addresses as the kernel has them, in hexadecimal."""
    tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()]
    return {row[1][:-5] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"}


def test_chief_and_two_workers_finish_a_search(start_process):
    processes = [start_process(name) for name in ("chief", "first", "second")]
    outputs = [process.communicate(timeout=600) for process in processes]
    assert [stderr for _, stderr in outputs if "keras-cycle: error" in stderr] == []
    assert [process.returncode for process in processes] == [0, 0, 0]

    chief, *workers = (stdout for stdout, _ in outputs)
    assert "Leaderboard" in chief and "Training" not in chief
    assert sorted(stdout.count(" of 3: ") for stdout in workers) == [1, 2]
    assert not any("Leaderboard" in stdout or "wins" in stdout for stdout in workers)
    trials = [json.loads(path.read_text()) for path in Path("out").glob("trials/*/trial.json")]
    best_directory = Path(
        "out/trials", min(trials, key=lambda trial: trial["scores"]["crps"])["name"]
    )
    assert Path("out/model.keras").read_bytes() == (best_directory / "model.keras").read_bytes()
    assert "verdict" in json.loads(Path("out/audit.json").read_text())
    assert kc.load("out").sample(np.zeros((1, 2))).shape == (1, 32, 2)


def test_restart_of_worker_or_chief_loses_no_trial():
    scheduler, store = create_scheduler()
    assert [scheduler.assign_trial(name) for name in ("a", "b", "a")] == [1, 2, 1]
    finish_trial(store, 2)
    first = store.read(1)

    scheduler, _ = create_scheduler()
    assert [scheduler.assign_trial(name) for name in ("c", "d", "e")] == [1, 3, None]
    assert store.read(1) == first
    finish_trial(store, 3)
    assert not scheduler.is_complete()
    finish_trial(store, 1)
    assert scheduler.is_complete()
    assert [trial.name for trial in scheduler.rank_trials()] == ["03", "02", "01"]


@pytest.mark.skipif(sys.platform != "linux", reason="Reads Linux's table of sockets.")
def test_chief_listens_on_loopback_alone_and_shares_no_port(port, monkeypatch):
    monkeypatch.setenv("KERASTUNER_TUNER_ID", "chief")
    monkeypatch.setenv("KERASTUNER_ORACLE_PORT", str(port))
    monkeypatch.setenv("KERASTUNER_ORACLE_IP", "")
    chief, (scheduler, _) = (
        cluster.ClusterConfig.from_environment(),
        create_scheduler(trial_count=0),
    )
    with cluster.serve_trials(scheduler, chief):
        # 127.0.0.1, as IPv4 or mapped into IPv6.
        assert get_listening_addresses(port) in ({"0100007F"}, {"0000000000000000FFFF00000100007F"})
        with (
            pytest.raises(ValueError, match="must be free"),
            cluster.serve_trials(scheduler, chief),
        ):
            pass
    assert not get_listening_addresses(port)


def test_misconfigured_worker_prints_one_line_and_takes_no_trial(port, monkeypatch, capsys):
    def get_error_line(*flags):
        assert cli.main([*TUNE, "--recipe=cvae", *flags]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    monkeypatch.setenv("KERASTUNER_TUNER_ID", "worker")
    assert "KERASTUNER_ORACLE_PORT" in get_error_line("--out=elsewhere")
    monkeypatch.setenv("KERASTUNER_ORACLE_PORT", str(port))
    with monkeypatch.context() as patch:
        patch.setattr(cluster, "_RPC_TIMEOUT_SECONDS", 0.1)
        assert f"from the chief at 127.0.0.1:{port}" in get_error_line("--out=elsewhere")

    scheduler, _ = create_scheduler(trial_count=0)
    Path("out").mkdir()
    Path("out/search.json").write_text('{"format_version": 1, "recipes": ["cgan"]}')
    with cluster.serve_trials(scheduler, cluster.ClusterConfig("chief", "127.0.0.1", port)):
        assert "share one --out" in get_error_line("--out=elsewhere")
        assert "different command" in get_error_line("--out=out")
    assert not Path("elsewhere").exists()
