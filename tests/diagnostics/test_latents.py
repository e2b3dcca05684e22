import numpy as np
import pytest

from keras_cycle import audit
from keras_cycle.data.problems import CounterExample
from keras_cycle.diagnostics import audit_latents

PROBLEM = CounterExample(correlation=0.8, size=4)
MEASUREMENTS, TARGETS = PROBLEM.simulate(1000, seed=0)


def encode(measurements, targets):
    return (targets - 0.8 * measurements) / 0.6


def generate(measurements, latents):
    return 0.8 * measurements + 0.6 * latents


def run_latent_audit(
    targets=TARGETS, measurements=MEASUREMENTS, encode=encode, generate=generate, **options
):
    report = audit_latents(targets, measurements, encode=encode, generate=generate, **options)
    values = {name: score.value for name, score in report.scores.items()}
    return {finding.family for finding in report.findings}, values


def test_exact_model_has_no_findings():
    families, values = run_latent_audit()
    assert not families
    assert values["latent_use"] == pytest.approx(1, abs=0.05)
    assert values["target_cycle_chance"] == pytest.approx(0.6 * 1.128, abs=0.03)


def test_counter_example_passes_the_papers_checks_and_fails_the_audit():
    draws = np.random.default_rng(0).normal(size=(1000, 32, 4))
    report = audit(TARGETS, draws, MEASUREMENTS, encode=PROBLEM.encode, generate=PROBLEM.generate)
    values = {name: score.value for name, score in report.latent.scores.items()}
    assert values["latent_cycle_error"] == values["target_cycle_error"] == 0
    assert max(values["encoded_kl"], values["cycled_kl"]) < 0.003
    assert report.verdict == "fail"
    assert [finding.family for finding in report.latent.findings] == ["dependence"]
    assert values["encoded_predictability"] == pytest.approx(0.8**2, abs=0.04)


def test_collapsed_encoder_scores_the_chance_level():
    families, values = run_latent_audit(encode=lambda measurements, targets: 0 * targets)
    assert {"latent cycle", "target cycle", "encoded z"} <= families
    assert values["latent_cycle_error"] == pytest.approx(0.798, abs=0.03)


def test_generator_that_ignores_z_is_named():
    families, values = run_latent_audit(generate=lambda measurements, latents: 0.8 * measurements)
    assert "use of z" in families
    assert values["latent_use"] == 0


def test_duplicate_dimensions_are_reported_despite_a_small_batch_kl():
    families, values = run_latent_audit(encode=lambda *pair: encode(*pair)[:, [0, 0, 1, 1]])
    assert "correlation" in families
    assert "encoded z" not in families
    assert values["encoded_correlation"] == pytest.approx(1, abs=0.1)


def test_two_point_latents_are_reported_despite_a_small_batch_kl():
    families, values = run_latent_audit(encode=lambda *pair: np.sign(encode(*pair)))
    assert "normality" in families
    assert "encoded z" not in families
    assert values["encoded_excess_kurtosis"] == pytest.approx(-2, abs=0.05)


@pytest.mark.parametrize("is_hidden", [True, False])
def test_probe_finds_z_hidden_in_the_background(is_hidden):
    def generate_image(measurements, latents):
        return np.stack([20 + latents[:, 0], 0.01 * latents[:, 0]], axis=1)

    def encode_image(measurements, images):
        return 100 * images[:, 1:] if is_hidden else images[:, :1] - 20

    images = np.stack([20 + encode(MEASUREMENTS, TARGETS), 0 * TARGETS], axis=1)
    families, values = run_latent_audit(images, encode=encode_image, generate=generate_image)
    assert ("hidden z" in families) == is_hidden
    assert values["steganography_probe"] == pytest.approx(0.798 * is_hidden, abs=0.03)
    assert values["steganography_control"] == pytest.approx(0.008 * (not is_hidden), abs=0.002)

    families, values = run_latent_audit(
        images, encode=encode_image, generate=generate_image, axes="CX", probe_steganography=False
    )
    assert "hidden z" not in families
    assert "steganography_probe" not in values


def test_network_with_the_wrong_output_is_named():
    with pytest.raises(ValueError, match=r"`generate` must return .* shape \(1000, 4\)"):
        run_latent_audit(generate=lambda measurements, latents: latents[:, :2])
    with pytest.raises(ValueError, match=r"`encode` must return finite .* diverged.* NaN"):
        run_latent_audit(encode=lambda measurements, targets: targets * np.nan)


def test_axes_of_another_rank_are_refused():
    with pytest.raises(ValueError, match="one letter for each axis"):
        run_latent_audit(axes="YX")
