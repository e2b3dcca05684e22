import types

import numpy as np
import pytest
from PIL import Image

import keras_cycle as kc
from keras_cycle import cli
from keras_cycle.runs.reproduction.evidence import Evidence
from keras_cycle.runs.reproduction.findings import evaluate_findings


def run_reproduce(directory, *flags):
    data = [
        "--data",
        str(directory / "images.npy"),
        "--preset",
        "tiny",
        "--out",
        str(directory / "out"),
    ]
    return cli.main(["reproduce", *data, "--axes=YX", "--set", "batch_size=16", *flags])


@pytest.mark.usefixtures("fast_training")
def test_one_command_runs_every_experiment_and_resumes(tmp_path, capsys):
    images = np.random.default_rng(0).normal(size=(100, 4, 4)).clip(0)
    np.save(tmp_path / "images.npy", images)
    out = tmp_path / "out"
    assert run_reproduce(tmp_path) == 0
    table = (out / "findings.md").read_text()
    assert table in capsys.readouterr().out
    assert len(table.splitlines()) == 12
    assert "nan" not in table
    for name in ("figure2", "figure3", "rare_features"):
        assert np.ptp(Image.open(out / f"{name}.png")) == 255

    trained, continued = kc.load(out / "two-cycle"), kc.load(out / "encoder-only")
    for name, network in trained.table.networks.items():
        pairs = network.get_weights(), continued.table.networks[name].get_weights()
        assert all(map(np.array_equal, *pairs, strict=True)) == (name != "encoder")

    (out / "overlap" / "model.keras").unlink()
    (out / "overlap" / "audit.json").unlink()
    assert run_reproduce(tmp_path) == 0
    assert capsys.readouterr().out.count("Experiment ") == 1
    assert (out / "findings.md").read_text() == table
    assert run_reproduce(tmp_path, "--seed", "1") == 1
    assert "different command" in capsys.readouterr().err
    assert run_reproduce(tmp_path, "--operator", "blur:1") == 1
    assert "downsamples without noise" in capsys.readouterr().err
    assert run_reproduce(tmp_path, "--axes", "XC") == 1
    assert "need images" in capsys.readouterr().err


def create_evidence(verdict, scores, faults, moments, errors, detail):
    return types.SimpleNamespace(
        get_score=lambda experiment, name: scores.get(f"{experiment} {name}", scores[name]),
        audits={
            "two-cycle": {"verdict": verdict},
            "overlap": {"latent": {"findings": [{"family": family} for family in faults]}},
        },
        compute_variational_moments=lambda: moments,
        models={"two-cycle": 0, "encoder-only": 1},
        perturbed_model=2,
        compute_latent_error=errors.__getitem__,
        compute_explained_variance=lambda: detail,
    )


def test_findings_hold_for_published_values_and_not_for_their_opposites():
    as_published = {
        "latent_use": 0.9,
        "spread_skill": 0.5,
        "latent_cycle_error": 0.8,
        "overlap latent_cycle_error": 0.07,
        "steganography_probe": 0.4,
        "steganography_control": 0.08,
        "cycled_spread": 0.2,
        "cycled_kl": 1.1,
        "no-latent-cycle cycled_kl": 0.01,
        "energy": 1.0,
    }
    published = create_evidence(
        "fail", as_published, ["hidden z"], (0, 1), [0.8, 0.77, 0.8], (0.8, 0.2)
    )
    assert {outcome for *_, outcome in evaluate_findings(published)} == {"held"}

    changes = {
        "latent_use": 0.05,
        "latent_cycle_error": 0.1,
        "cycled_kl": 0.01,
        "conditional energy": 2,
    }
    opposite = create_evidence(
        "pass", as_published | changes, [], (0.9, 0.1), [0.8, 0.2, 0.2], (0.9, 0.9)
    )
    assert {outcome for *_, outcome in evaluate_findings(opposite)} == {"did not hold"}


def test_reconstructing_the_leading_component_explains_only_common_detail():
    rng = np.random.default_rng(0)
    strong, weak = np.array([[[1, 1], [-1, -1]], [[1, -1], [1, -1]]])
    common = rng.normal(size=(4000, 1, 1)) * 3 * strong
    rare = rng.normal(size=(4000, 1, 1)) * weak
    cases = kc.data.Split(np.zeros((4000, 1, 1)), common + rare)
    model = types.SimpleNamespace(encode=lambda *_: None, generate=lambda *_: common)
    evidence = Evidence({"two-cycle": model}, {}, cases, cases, None)
    assert evidence.compute_explained_variance() == pytest.approx((1, 0), abs=0.01)
    assert evidence.find_rarest_cases(1) == np.abs(rare[:, 0, 0]).argmax()
