"""Describes the latent side's faults in sentences."""

import math
from collections.abc import Mapping

from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.statistics.findings import Finding

_MIN_STANDARD_ERRORS = 4  # A finding must be this far from its ideal.

_SENTENCES = {
    "use of z": (
        "The generator all but ignores z: a new z moves a draw by {latent_use:.0%} of its error."
    ),
    "latent cycle": (
        "The encoder does not recover z from a draw: its error is {latent_cycle_error:.2f}, where "
        "always guessing zero gives {latent_cycle_chance_zero:.2f}."
    ),
    "target cycle": (
        "A target is not rebuilt from its own z: the error is {target_cycle_error:.3g}, where a "
        "random z gives {target_cycle_chance:.3g}."
    ),
    "hidden z": (
        "z is hidden in the background (steganography): flattening it takes the latent error from "
        "{latent_cycle_error:.2f} to {steganography_probe:.2f}, where as much noise elsewhere "
        "gives {steganography_control:.2f}."
    ),
    "encoded z": (
        "Real targets' latents are not standard: their mean is {encoded_mean:.2f}, their spread "
        "{encoded_spread:.2f} and their batch KL {encoded_kl:.2f}."
    ),
    "cycled z": (
        "Draws' latents are not standard: their mean is {cycled_mean:.2f}, their spread "
        "{cycled_spread:.2f} and their batch KL {cycled_kl:.2f}."
    ),
    "correlation": (
        "The encoded latents' dimensions are correlated: {encoded_correlation:.2f}, where "
        "independent ones give 0, and it passes 1 when each has more than one near copy."
    ),
    "normality": (
        "The encoded latents are not normal: their Kolmogorov distance is "
        "{encoded_normality_gap:.2f} and their excess kurtosis {encoded_excess_kurtosis:.1f}."
    ),
    "dependence": (
        "The measurement predicts {encoded_predictability:.0%} of the encoded latents' variance, "
        "so a z drawn without regard to it is wrong."
    ),
}
_PRIOR_ADVICE = "Train longer, or on more data. If the verdicts above are good, it can be ignored."
_ADVICE = {
    "use of z": "Lower the weight of the target's reconstruction, or train on a proper score.",
    "latent cycle": (
        "Where targets have atoms or steps, many z give one draw and this is expected. Otherwise "
        "raise the weight of the latent cycle."
    ),
    "target cycle": "Use a larger latent, or raise the weight of the target's reconstruction.",
    "hidden z": "Let no loss term train both the generator and the encoder.",
}


def describe_latent_faults(scores: Mapping[str, Estimate], case_count: int) -> list[Finding]:
    """Returns a finding for each score that is both clearly and materially off."""
    values = {name: estimate.value for name, estimate in scores.items()}

    def exceeds(name: str, limit: float, ideal: float = 0.0) -> bool:
        return values[name] - ideal > max(limit, _MIN_STANDARD_ERRORS * scores[name].standard_error)

    cycle_error = values["latent_cycle_error"]
    control_effect = abs(values.get("steganography_control", cycle_error) - cycle_error)
    kl_limit = 0.02 + 10 / case_count  # True normal latents give about 1 / case_count.
    has_fault = {
        "use of z": values["latent_use"] < 0.1,
        "latent cycle": exceeds("latent_cycle_error", values["latent_cycle_chance_zero"] / 2),
        "target cycle": exceeds("target_cycle_error", values["target_cycle_chance"] / 2),
        "hidden z": "steganography_probe" in scores
        and exceeds(
            "steganography_probe", max(0.05, cycle_error / 2, 3 * control_effect), ideal=cycle_error
        ),
        "encoded z": values["encoded_kl"] > kl_limit,
        "cycled z": values["cycled_kl"] > kl_limit,
        "correlation": exceeds("encoded_correlation", 0.3),
        "normality": exceeds("encoded_normality_gap", 0.03 + 1 / math.sqrt(case_count)),
        "dependence": exceeds("encoded_predictability", 0.02),
    }
    return [
        Finding(
            _SENTENCES[family].format_map(values), family, advice=_ADVICE.get(family, _PRIOR_ADVICE)
        )
        for family in has_fault
        if has_fault[family]
    ]
