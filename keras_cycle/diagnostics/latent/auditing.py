"""The latent side of a model with an encoder: its two cycles, and its latents' distribution."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from keras_cycle.axes import AxisSpec, Shape
from keras_cycle.diagnostics.cases import as_measurements, as_real_array, select_evenly
from keras_cycle.diagnostics.estimate import Estimate
from keras_cycle.diagnostics.latent.distribution import (
    compute_dependence_scores,
    compute_moment_scores,
)
from keras_cycle.diagnostics.latent.findings import describe_latent_faults
from keras_cycle.diagnostics.statistics.findings import Finding

type Network = Callable[..., ArrayLike]

_ZERO_GUESS_ERROR = math.sqrt(2 / math.pi)
_INDEPENDENT_GUESS_ERROR = 2 / math.sqrt(math.pi)
MIN_LATENT_CASES = 4

_MAX_CASES = 2000
_MAX_VALUES = 2**23
_VALUES_PER_CALL = 2**17  # Of targets, in one call to a network.
_MAX_PLOTTED_DIMENSIONS = 100
_MIN_BACKGROUND_FRACTION = 0.05  # A value this common in the targets is their background.
_BACKGROUND_TOLERANCE = 0.05  # Of the targets' range.


@dataclasses.dataclass(frozen=True, repr=False)
class LatentReport:
    """The result of `audit_latents`. docs/audit.md defines each score.

    Attributes:
        scores: Cycle errors with their chance levels, the latents' statistics, and the
            steganography probe with its control if the targets have a flat background.
        findings: What is clearly wrong, in plain words.
        drawn: Some dimensions of the latents drawn from the prior, a row per case.
        cycled: The same latents after generating and encoding.
        encoded: The same dimensions of the real targets' latents.
    """

    scores: Mapping[str, Estimate]
    findings: list[Finding]
    drawn: np.ndarray
    cycled: np.ndarray
    encoded: np.ndarray

    def __str__(self) -> str:
        lines = [finding.format_item() for finding in self.findings] or [
            "- Nothing is clearly wrong."
        ]
        return "\n".join(["Latent side:", *lines])

    __repr__ = __str__


def audit_latents(
    targets: ArrayLike,
    measurements: ArrayLike,
    *,
    encode: Network,
    generate: Network,
    axes: str | AxisSpec | None = None,
    covariates: Sequence[ArrayLike] = (),
    probe_steganography: bool = True,
    seed: int = 0,
) -> LatentReport:
    """Checks an encoder and a generator against each other, on at most 2,000 cases.

    A sound latent side does not make the posterior right: only `audit` tests that.

    >>> from keras_cycle.data.problems import CounterExample
    >>> model = CounterExample()
    >>> measurements, targets = model.simulate(500, seed=0)
    >>> report = audit_latents(targets, measurements, encode=model.encode, generate=model.generate)
    >>> report.scores["latent_cycle_error"].value
    0.0

    Args:
        targets: Held-out targets, cases first.
        measurements: Their measurements.
        encode: `encode(measurements, targets)` returns latents, cases first.
        generate: `generate(measurements, latents)` returns targets. The latents' prior is N(0, I).
        axes: The axes of one target, as for `audit`. They are checked against `targets`; both
            functions get arrays in that layout, and no score depends on it.
        covariates: Further inputs, each `(cases, ...)`. If there are any, both functions get their
            rows as the keyword `covariates`.
        probe_steganography: Whether to test if the latent is hidden in the background. Only an
            encoder that is trained with its generator can learn that, and not a flow's inverse.
        seed: Fixes the latents that are drawn.

    Returns:
        The scores that docs/audit.md defines, and a finding for each that is clearly wrong.
    """
    targets = as_real_array(targets, "targets")
    if axes is not None:
        AxisSpec.resolve(axes, targets.shape[1:], "`targets`")
    measurements = as_measurements(measurements, len(targets))
    if len(targets) < MIN_LATENT_CASES:
        raise ValueError(
            f"The latent side needs {MIN_LATENT_CASES} cases or more. Received: {len(targets)}"
        )
    max_count = min(_MAX_CASES, max(_MAX_VALUES // targets[0].size, 32))
    case_indices = select_evenly(len(targets), max_count)
    targets, measurements = targets[case_indices], measurements[case_indices]
    if not np.isfinite(targets).all():
        raise ValueError("The encoder needs finite `targets`. Received: NaN or infinity")

    conditions = [measurements, *(np.asarray(part)[case_indices] for part in covariates)]
    run_encoder = functools.partial(_call_in_batches, encode, "encode", None, conditions)
    run_generator = functools.partial(
        _call_in_batches, generate, "generate", targets.shape[1:], conditions
    )
    # Not the stream of default_rng(seed), from which the targets themselves may have come.
    rng = np.random.default_rng(seed).spawn(1)[0]
    encoded = run_encoder(targets)
    drawn, redrawn = rng.standard_normal((2, *encoded.shape), np.float32)
    generated = run_generator(drawn)
    cycled = run_encoder(generated)
    draw_errors = _compute_errors(generated, targets)
    scores = {
        "latent_cycle_error": Estimate.from_mean(_compute_errors(cycled, drawn)),
        "latent_cycle_chance_zero": Estimate(_ZERO_GUESS_ERROR, 0.0),
        "latent_cycle_chance_independent": Estimate(_INDEPENDENT_GUESS_ERROR, 0.0),
        "target_cycle_error": Estimate.from_mean(_compute_errors(run_generator(encoded), targets)),
        "target_cycle_chance": Estimate.from_mean(draw_errors),
        "latent_use": Estimate.from_ratio(
            _compute_errors(run_generator(redrawn), generated), draw_errors
        ),
    }
    if probe_steganography:
        for name, perturbed in _perturb_background(generated, targets, rng):
            scores[name] = Estimate.from_mean(_compute_errors(run_encoder(perturbed), drawn))

    drawn, cycled, encoded = map(_flatten_cases, (drawn, cycled, encoded))
    scores |= {f"cycled_{name}": score for name, score in compute_moment_scores(cycled).items()}
    encoded_scores = compute_moment_scores(encoded) | compute_dependence_scores(
        encoded, measurements
    )
    scores |= {f"encoded_{name}": score for name, score in encoded_scores.items()}
    plotted = select_evenly(drawn.shape[1], _MAX_PLOTTED_DIMENSIONS)
    findings = describe_latent_faults(scores, len(targets))
    return LatentReport(
        scores, findings, drawn[:, plotted], cycled[:, plotted], encoded[:, plotted]
    )


def _call_in_batches(
    network: Network,
    name: str,
    output_shape: Shape | None,
    conditions: Sequence[np.ndarray],
    inputs: np.ndarray,
) -> np.ndarray:
    """Returns the network's validated outputs, `(cases, *output_shape)`, or of any one shape."""
    batch_size = max(1, _VALUES_PER_CALL // max(inputs[0].size, math.prod(output_shape or ())))
    batches = []
    for start in range(0, len(inputs), batch_size):
        rows = slice(start, start + batch_size)
        measurements, *covariates = (part[rows].copy() for part in conditions)
        options = {"covariates": covariates} if covariates else {}
        outputs = as_real_array(network(measurements, inputs[rows].copy(), **options), name)
        case_shape = outputs.shape[1:] if output_shape is None else output_shape
        if outputs.shape != (expected := (len(inputs[rows]), *case_shape)):
            raise ValueError(
                f"`{name}` must return values of shape {expected}. Received: shape {outputs.shape}"
            )
        if not np.isfinite(outputs).all():
            raise ValueError(
                f"`{name}` must return finite values; the model's training may have diverged. "
                f"Received: NaN or infinity, for inputs of up to {np.abs(inputs[rows]).max():.2g}"
            )
        batches.append(outputs)
    return np.concatenate(batches)


def _flatten_cases(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).astype(np.float64)


def _compute_errors(values: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Returns each case's mean absolute error."""
    return np.abs(_flatten_cases(values) - _flatten_cases(expected)).mean(1)


def _perturb_background(
    generated: np.ndarray, targets: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the steganography probe and its control, if the targets have a flat background.

    The probe sets values near the background to it. The control adds noise of the same norm to
    the other values.
    """
    values, counts = np.unique(targets, return_counts=True)
    if counts.max() < max(_MIN_BACKGROUND_FRACTION * targets.size, 2):
        return
    rows, background = _flatten_cases(generated), float(values[counts.argmax()])
    target_range = float(values[-1]) - float(values[0])
    is_background = np.abs(rows - background) <= _BACKGROUND_TOLERANCE * target_range
    flattened = np.where(is_background, background, rows)
    noise = rng.standard_normal(rows.shape) * ~is_background
    scales = np.linalg.norm(flattened - rows, axis=1) / np.linalg.norm(noise, axis=1).clip(1e-12)
    dtype = np.result_type(generated, np.float32)
    for name, perturbed in ("probe", flattened), ("control", rows + noise * scales[:, None]):
        yield f"steganography_{name}", perturbed.reshape(generated.shape).astype(dtype)
