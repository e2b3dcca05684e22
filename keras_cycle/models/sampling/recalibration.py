"""Corrects the spread of a model's draws on cases that it was not trained on.

A network fits its training cases better than new ones, and learns its spread from those smaller
errors. With little data it is then overconfident, and more so in some cases than in others.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_cycle import diagnostics
from keras_cycle.data.missing import are_finite_where_valid
from keras_cycle.layers import LatentMap
from keras_cycle.models.inputs import to_array
from keras_cycle.models.sampling.posterior import Posterior

_NUM_DRAWS = 4
# Fewer cases would leave more noise in the spread than a long training does. A short training uses
# one for every `_TRAINED_CASES_PER_CASE` that it has seen, so that calibration stays cheap.
_CASE_COUNT_RANGE, _TRAINED_CASES_PER_CASE = (500, 4000), 60
# A standard error needs this many cases, or two cases with this many values in all.
_MIN_CASES, _MIN_VALUES = 10, 1000
_SPREAD_RANGE, _STRETCH_RANGE = (0.8, 3.0), (1.0, 4.0)
_MAX_ITERATIONS, _TOLERANCE = 4, 0.1
_MAX_TYPICAL_CASE_FACTOR = 1.015
# With fewer values, a residual's norm is part of its shape, and stretching it would move modes.
_MIN_STRETCHED_VALUES = 32


def set_spread(model: Posterior, spread: float, stretch: float = 1.0) -> None:
    for network in model.table.networks.values():
        if isinstance(network, LatentMap):
            network.spread.assign(spread)
            network.stretch.assign(stretch)


def estimate_cost_in_steps(case_count: int | None, batch_size: int) -> int:
    """Returns how many training steps last as long as one validation and `recalibrate`.

    Args:
        case_count: The number of validation cases, if it is known.
        batch_size: The number of cases in a training step.
    """
    case_count = min(case_count or _CASE_COUNT_RANGE[1], _CASE_COUNT_RANGE[1])
    return (_NUM_DRAWS // 2 + 1) * math.ceil(case_count / batch_size)


def recalibrate(model: Posterior, batches: Iterable[Any], trained_case_count: int) -> None:
    """Matches the draws to the validation errors in size, and in how much that size varies.

    Args:
        model: A model whose spread is 1.
        batches: Batches of `(measurements, targets)` that it was not trained on.
        trained_case_count: The number of cases in all its training steps.
    """
    case_count = np.clip(trained_case_count // _TRAINED_CASES_PER_CASE, *_CASE_COUNT_RANGE)
    measurements, targets = _concatenate_batches(batches, int(case_count))
    if len(targets) < (2 if targets.size >= _MIN_VALUES else _MIN_CASES):
        return
    spread = stretch = 1.0
    for remaining_iterations in reversed(range(_MAX_ITERATIONS)):
        draws = model.sample(measurements, _NUM_DRAWS, seed=0)
        if not are_finite_where_valid(draws, targets):
            raise FloatingPointError(
                "Training diverged: the draws for the validation cases are NaN or infinite."
            )
        previous_spread, previous_stretch = spread, stretch
        log_distances = _compute_log_distances(targets, draws)
        correction = _compute_spread_correction(targets, draws, log_distances)
        spread = float(np.clip(spread * correction, *_SPREAD_RANGE))
        change = abs(math.log(spread / previous_spread))
        # Stretching also moves the spread, so it waits for that to converge, and never comes last.
        if remaining_iterations and _can_stretch(model) and change < 2 * _TOLERANCE:
            correction = _compute_stretch_correction(log_distances)
            proposal = float(np.clip(stretch * correction, *_STRETCH_RANGE))
            stretch = proposal if abs(proposal / stretch - 1) > _TOLERANCE else stretch
        set_spread(model, spread, stretch)
        # A large change also moves the draws' mean, or meets the bounds, so it is checked.
        if stretch == previous_stretch and change < _TOLERANCE:
            break


def _concatenate_batches(batches: Iterable[Any], case_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the measurements and the targets of the first batches that hold `case_count`."""
    measurements, targets = [], []
    for batch in batches:
        measurements.append(np.asarray(to_array(batch[0])))
        targets.append(np.asarray(to_array(batch[1])))
        if (case_count := case_count - len(batch[0])) <= 0:
            break
    return np.concatenate(measurements), np.concatenate(targets)


def _can_stretch(model: Posterior) -> bool:
    # Tiles of one image would be stretched apart, and a density would no longer be exact.
    if model.any_size or "log_density" in model.table.values:
        return False
    return math.prod(model.latent_shape()) >= _MIN_STRETCHED_VALUES


def _compute_log_distances(targets: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Returns the log distance of the target, and then of each draw, from their common mean.

    The shape is `(cases, 1 + draws)`, without the cases in which a distance is zero.
    """
    members = np.concatenate([targets.reshape(draws[:, :1].shape), draws], axis=1)
    members = members.reshape(len(draws), _NUM_DRAWS + 1, -1)
    members = np.where(np.isnan(members[:, :1]), 0, members)
    distances = np.linalg.norm(members - members.mean(axis=1, keepdims=True), axis=2)
    return np.log(distances[distances.min(axis=1) > 0])


def _compute_spread_correction(
    targets: np.ndarray, draws: np.ndarray, log_distances: np.ndarray
) -> float:
    """Matches the mean squared error, and moves slightly towards the typical case's error."""
    ratio = diagnostics.scores(targets.reshape(draws[:, 0].shape), draws)["spread_skill"]
    if not (0 < ratio.value < math.inf and ratio.standard_error > 0):
        return 1.0
    correction = _shrink_factor(1 / ratio.value, ratio.standard_error / ratio.value)
    if len(log_distances) < _MIN_CASES:
        return correction
    # A few cases dominate the mean square, so this estimate has less variance. The common mean
    # follows the target, and hides a fraction of its excess.
    excess = (log_distances[:, 0] - log_distances[:, 1:].mean(axis=1)) / (1 - 1 / _NUM_DRAWS)
    factor = _shrink_factor(math.exp(excess.mean()) / correction, excess.std() / len(excess) ** 0.5)
    limit = _MAX_TYPICAL_CASE_FACTOR
    return correction * float(np.clip(factor, 1 / limit, limit))


def _compute_stretch_correction(log_distances: np.ndarray) -> float:
    """Returns how much more the target's log distance varies than a draw's does."""
    if len(log_distances) < _MIN_CASES:
        return 1.0
    draw_variance = log_distances[:, 1:].var(axis=1, ddof=1).mean()
    excess = log_distances[:, 0] - log_distances[:, 1:].mean(axis=1)
    target_variance = excess.var() - draw_variance / _NUM_DRAWS
    if min(target_variance, draw_variance) <= 0:
        return 1.0
    return _shrink_factor(math.sqrt(target_variance / draw_variance), len(excess) ** -0.5)


def _shrink_factor(factor: float, relative_error: float) -> float:
    """Shrinks a correction towards 1, by more the closer it is to its own standard error."""
    signal = math.log(factor) ** 2
    return factor ** (signal / (signal + relative_error**2 or 1))
