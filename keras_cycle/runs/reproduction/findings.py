"""Each of the paper's findings, what we measure, and a fixed rule for whether it held."""

import math
from collections.abc import Iterator

from keras_cycle.runs.reproduction.evidence import Evidence

# An encoder that always answers zero has a latent error of 0.798. Above this, it is no better.
_CHANCE_LATENT_ERROR = 0.7


def evaluate_findings(evidence: Evidence) -> list[tuple[str, str, str]]:
    """Returns rows of the paper's finding, ours, and `held`, `did not hold` or `not testable`."""
    outcomes = {True: "held", False: "did not hold", None: "not testable"}
    return [(claim, result, outcomes[held]) for claim, result, held in _check_findings(evidence)]


def _check_findings(evidence: Evidence) -> Iterator[tuple[str, str, bool | None]]:
    get_score = evidence.get_score

    latent_use = get_score("two-cycle", "latent_use")
    yield (
        "Draws are diverse (Fig. 2)",
        f"A new z moves a draw by {latent_use:.0%} of its error. "
        "Judge by eye whether they look real",
        latent_use > 0.5,
    )

    verdict = evidence.audits["two-cycle"]["verdict"]
    yield (
        "The draws do not represent the posterior",
        f"Audit: {verdict}; spread/skill {get_score('two-cycle', 'spread_skill'):.2f}",
        None if verdict == "inconclusive" else verdict == "fail",
    )

    mu, sigma = evidence.compute_variational_moments()
    error = get_score("variational", "latent_cycle_error")
    yield (
        "A variational encoder collapses to mu = 0, sigma = 1, with no latent cycle",
        f"RMS mu {mu:.2f}, mean sigma {sigma:.2f}; latent L1 {error:.2f}",
        mu < 0.2 and abs(sigma - 1) < 0.2 and error > _CHANCE_LATENT_ERROR,
    )

    error, probe = (
        get_score("overlap", "latent_cycle_error"),
        get_score("overlap", "steganography_probe"),
    )
    control = get_score("overlap", "steganography_control")
    faults = [fault["family"] for fault in evidence.audits["overlap"]["latent"]["findings"]]
    has_background = not math.isnan(probe)
    yield (
        "Overlapping losses hide z in the background: making it black takes latent L1 from 0.07 "
        "to 0.4",
        f"From {error:.2f} to {probe:.2f}; as much noise elsewhere gives {control:.2f}"
        if has_background
        else "These images have no flat background",
        "hidden z" in faults if has_background else None,
    )

    error, spread = (
        get_score("two-cycle", "latent_cycle_error"),
        get_score("two-cycle", "cycled_spread"),
    )
    yield (
        "Without overlap, E predicts z_cyc near 0 (Fig. 3a)",
        f"Latent L1 {error:.2f}, where zero gives 0.80; spread of z_cyc {spread:.2f}",
        error > _CHANCE_LATENT_ERROR and spread < 0.5,
    )

    weighted_kl, unweighted_kl = (
        get_score("two-cycle", "cycled_kl"),
        get_score("no-latent-cycle", "cycled_kl"),
    )
    yield (
        "The KL terms win only when the latent weight is near 0",
        f"Batch KL of z_cyc {weighted_kl:.3f}, and {unweighted_kl:.3f} at weight 0",
        unweighted_kl < 0.05 < weighted_kl,
    )

    models = evidence.models["two-cycle"], evidence.models["encoder-only"], evidence.perturbed_model
    initial_error, retrained_error, perturbed_error = map(evidence.compute_latent_error, models)
    gain = initial_error - retrained_error
    yield (
        "Training E alone afterwards helps little: about 4% (Fig. 3b)",
        f"Latent L1 from {initial_error:.3f} to {retrained_error:.3f}: {gain / initial_error:.1%}",
        gain < 0.1 * initial_error,
    )
    yield (
        "One update of G undoes that",
        f"Latent L1 from {retrained_error:.3f} to {perturbed_error:.3f}",
        perturbed_error - retrained_error > gain / 2 if gain > 0.01 * initial_error else None,
    )

    common, rare = evidence.compute_explained_variance()
    yield (
        "x_cyc loses rare features such as text",
        f"It rebuilds {common:.0%} of the common detail's variance and {rare:.0%} of the rare's",
        rare < min(common, 0.5),
    )

    consistent, conditional = get_score("two-cycle", "energy"), get_score("conditional", "energy")
    yield (
        "A conditional critic and the consistency terms look alike",
        f"Energy score {conditional:.4g} with the critic, {consistent:.4g} with the terms",
        abs(conditional - consistent) < 0.1 * consistent,
    )
