"""The audit, from arrays to report."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.axes import AxisSpec
from keras_cycle.complex_values import to_real_channels
from keras_cycle.diagnostics.baselines import compare_baselines
from keras_cycle.diagnostics.cases import (
    Cases,
    as_measurements,
    as_real_array,
    fill_masked,
    infer_axes,
)
from keras_cycle.diagnostics.conformal import ConformalCalibrator, estimate_coverage
from keras_cycle.diagnostics.latent.auditing import MIN_LATENT_CASES, Network, audit_latents
from keras_cycle.diagnostics.report.examples import select_examples
from keras_cycle.diagnostics.report.report import Report
from keras_cycle.diagnostics.statistics.findings import describe_faults
from keras_cycle.diagnostics.statistics.informed import Measurements
from keras_cycle.diagnostics.statistics.ranking import compute_rank_statistics
from keras_cycle.diagnostics.statistics.significance import run_rank_tests
from keras_cycle.diagnostics.statistics.uses import compute_use_verdicts
from keras_cycle.diagnostics.statistics.verdict import compute_verdict
from keras_cycle.operators import Operator


def audit(
    targets: ArrayLike,
    draws: ArrayLike,
    measurements: ArrayLike,
    *,
    axes: str | AxisSpec | None = None,
    operator: Operator | None = None,
    mask: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    covariates: Sequence[ArrayLike] = (),
    baseline: ArrayLike | None = None,
    calibrator: ConformalCalibrator | None = None,
    statistics: Mapping[str, Callable[..., Any]] | None = None,
    encode: Network | None = None,
    generate: Network | None = None,
    probe_steganography: bool = True,
    tolerance: float = 0.1,
    title: str | None = None,
    units: str | None = None,
    seed: int = 0,
) -> Report:
    """Tests whether `draws` come from the posterior of `targets` given `measurements`.

    If they do, a target is just one more draw, and its rank among them is uniform by any
    statistic. A right sampler gets `minor` or `fail` at most 1% of the time.

    >>> from keras_cycle.data.problems import GaussianField
    >>> problem = GaussianField()
    >>> measurements, targets = problem.simulate(1000, seed=0)
    >>> draws = problem.posterior(measurements, num_draws=32, seed=0)
    >>> audit(targets, draws, measurements).verdict
    'pass'
    >>> audit(targets, 0.8 * draws, measurements).verdict
    'fail'

    Args:
        targets: The true values of cases that the sampler was not trained on, `(cases, ...)`:
            vectors, signals, images or volumes, in any units. Any array may be memory-mapped.
        draws: The sampler's draws, `(cases, draws, ...)`.
        measurements: What the sampler was given, `(cases, ...)`: real or complex, with NaN
            where a value is missing.
        axes: The axes of one target, such as `"X"`, `"CYX"` or `"ZYX"`; see `AxisSpec`. By default
            they are inferred from its shape, as a vector or an image where that is possible.
        operator: How measurements are made, to check that the draws agree with them.
        mask: True where a target's value is missing, shaped as one target or as all of them.
            NaN in `targets` needs no mask.
        groups: A label per case. Cases that share one, such as patches of one image, do not count
            as independent.
        covariates: The sampler's further inputs, each `(cases, ...)`. The learned statistics see
            them beside the measurements, and `encode` and `generate` get them as a keyword.
        baseline: Another method's estimates, shaped as `targets`. The draws' mean is compared with
            the best of it and the built-in baselines.
        calibrator: A fitted `ConformalCalibrator`, whose intervals' coverage is then reported.
        statistics: Further quantities to test, by name. Each is `function(targets)` or
            `function(measurements, targets)`, and returns one number per target.
        encode: `encode(measurements, targets)` returns latents. With `generate`, it adds the
            latent side to the report, which does not affect the verdict.
        generate: `generate(measurements, latents)` returns targets.
        probe_steganography: See `audit_latents`.
        tolerance: The largest distance of any statistic's ranks from uniform that is `minor`.
        title: The report's heading.
        units: The targets' units, for the report's colour bars and scores.
        seed: Fixes the breaking of ties and the choice of cases to learn from.

    Returns:
        The verdict, one for each use, the findings, the scores and every test.

    Raises:
        ValueError: If the input is malformed. The message names the cause.
    """
    statistics = statistics or {}
    _validate_options(operator, statistics, encode, generate, tolerance)
    if axes is None and operator is not None and operator.axis_spec is not None:
        axes = operator.get_axes(np.shape(targets)[1:])
    cases = Cases(targets, draws, mask, groups, axes)
    measurements = as_measurements(to_real_channels(measurements, cases.axes), len(cases))
    if axes is None:
        measurement_axes = infer_axes(measurements.shape[1:])
    else:
        measurement_axes = cases.axes.derive_for_rank(measurements.ndim - 1)
        operator = operator and operator.with_axes(cases.axes)
    further_inputs = [as_measurements(part, len(cases), "covariates") for part in covariates]
    measured = Measurements(measurements, measurement_axes, further_inputs)
    estimates = _as_baseline(baseline, cases)

    # Not the stream of default_rng(seed), from which the data themselves may have come.
    rng = np.random.default_rng(seed).spawn(1)[0]
    rank_statistics = compute_rank_statistics(cases, measured, operator, statistics, rng)
    tests = run_rank_tests(rank_statistics.ranks, cases.groups, rng)
    decision = compute_verdict(tests, rank_statistics, cases, tolerance)
    baselines = compare_baselines(cases, measured, operator, estimates)
    conformal_coverage = {} if calibrator is None else estimate_coverage(calibrator, cases)
    uses = compute_use_verdicts(
        rank_statistics,
        tests,
        baselines,
        conformal_coverage,
        case_count=len(cases.usable_indices),
        cases_needed=decision.cases_needed,
        num_draws=cases.num_draws,
        tolerance=tolerance,
    )
    latent = None
    # A diverged sampler's draws would overflow its encoder, and the findings name that cause.
    can_encode = len(cases) >= MIN_LATENT_CASES and not rank_statistics.has_diverged
    if encode is not None and generate is not None and can_encode:
        latent = audit_latents(
            _impute_targets(cases),
            measurements,
            encode=encode,
            generate=generate,
            covariates=covariates,
            probe_steganography=probe_steganography,
            seed=seed,
        )
    return Report(
        title=title or "Posterior audit",
        verdict=decision.verdict,
        reason=decision.reason,
        findings=describe_faults(tests, rank_statistics),
        uses=uses,
        baselines=baselines,
        scores=rank_statistics.scores | conformal_coverage,
        tests=tests,
        latent=latent,
        case_count=len(cases),
        group_count=int(cases.groups.max()) + 1,
        num_draws=cases.num_draws,
        shape=cases.shape,
        axes=cases.axes,
        missing_fraction=float(cases.missing.mean()) if cases.has_mask else 0.0,
        cases_needed=decision.cases_needed,
        tolerance=tolerance,
        seed=seed,
        coverage=rank_statistics.coverage,
        coverage_by_spread=rank_statistics.coverage_by_spread,
        units=units,
        examples=select_examples(cases, measured, rank_statistics),
    )


def _validate_options(
    operator: object, statistics: object, encode: object, generate: object, tolerance: float
) -> None:
    if not 0.005 <= tolerance < 0.5:
        raise ValueError(f"`tolerance` must be in [0.005, 0.5). Received: {tolerance}")
    if (encode is None) != (generate is None):
        raise ValueError("The latent side needs both `encode` and `generate`. Received: only one")
    if operator is not None and not isinstance(operator, Operator):
        raise ValueError(
            "`operator` must be a keras_cycle.operators.Operator, or of a subclass with your own "
            f"`forward`. Received: {type(operator).__name__}"
        )
    if not isinstance(statistics, Mapping) or not all(map(callable, statistics.values())):
        raise ValueError(
            f"`statistics` must map names to functions. Received: {type(statistics).__name__}"
        )


def _as_baseline(values: ArrayLike | None, cases: Cases) -> np.ndarray | None:
    if values is None:
        return None
    estimates = as_real_array(fill_masked(values), "baseline")
    if estimates.shape != cases.targets.shape or not (np.isfinite(estimates) | cases.missing).all():
        raise ValueError(
            f"`baseline` must be finite, with shape {cases.targets.shape}. Received: "
            f"{'NaN or infinity' if estimates.shape == cases.targets.shape else estimates.shape}"
        )
    return estimates


def _impute_targets(cases: Cases) -> np.ndarray:
    """Returns the targets with a draw in place of missing values, which no encoder accepts."""
    if not cases.has_mask:
        return cases.targets
    return np.where(cases.missing, np.nan_to_num(cases.draws[:, 0]), cases.targets)
