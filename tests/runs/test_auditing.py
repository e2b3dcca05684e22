import json
import types

import numpy as np
import pytest

from keras_cycle import AxisSpec, data, operators, runs
from keras_cycle.diagnostics.report import page
from keras_cycle.runs import auditing


@pytest.mark.parametrize(
    ("axes", "case_shape", "expected"),
    [
        (None, (4000,), 2000),
        (None, (28, 28, 3), 1020),
        ("X", (4000,), 200),
        ("XC", (4000, 2), 200),
        ("CYX", (3, 28, 28), 1020),
        ("ZYX", (20, 20, 20), 100),
    ],
)
def test_default_case_count_follows_the_spatial_size(axes, case_shape, expected):
    targets = np.broadcast_to(np.uint8(0), (3000, *case_shape))
    cases = data.Split(np.zeros((3000, 1)), targets)
    assert len(auditing.choose_cases(cases, None, axes and AxisSpec(axes))) == expected


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    """A run of signals with a flat background, without a model."""
    monkeypatch.setattr(page, "render_page", lambda fields: "")
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "recipe": "", "seed": 0}))
    targets = np.random.default_rng(0).normal(size=(12, 16)).clip(0)
    cases = data.Split(targets.reshape(12, 4, 4).mean(-1), targets)
    runs.RunFolder(tmp_path).write_held_out(cases, operators.Downsample(4))
    return runs.RunFolder(tmp_path)


def create_model(draws, encoder=None):
    return types.SimpleNamespace(
        axes=AxisSpec("X"),
        sample=lambda measurements, **options: draws,
        pack_inputs=lambda measurements, covariates, targets: measurements,
        frame=types.SimpleNamespace(has_case_masks=False),
        conformal_calibrator=None,
        has_encoder=True,
        encoder=encoder,
        encode=lambda measurements, targets: targets,
        generate=lambda measurements, latents: latents,
    )


@pytest.mark.parametrize("encoder", [None, "network"])
def test_run_is_audited_on_its_axes_and_probed_only_with_an_encoder_network(run_directory, encoder):
    draws = np.random.default_rng(1).normal(size=(12, 4, 16))
    report = auditing.audit_model(create_model(draws, encoder), run_directory, None)
    assert report.axes == AxisSpec("X")
    assert report.scores["target_misfit"].value == pytest.approx(0, abs=1e-12)
    assert ("steganography_probe" in report.latent.scores) == bool(encoder)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_draws_are_reported_as_divergence(run_directory, value):
    with pytest.raises(FloatingPointError, match=r"model\.keras diverged"):
        auditing.audit_model(create_model(np.full((12, 4, 16), value)), run_directory, None)
