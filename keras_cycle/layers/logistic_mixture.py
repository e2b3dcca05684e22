"""A mixture of logistic distributions, restricted to an interval and to a `Support`."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from keras import ops

from keras_cycle.backend import Tensor
from keras_cycle.support import Support

_BISECTION_STEPS = 22
_MIN_PROBABILITY = 1e-30


class Interval(NamedTuple):
    """Two ends for each value, which may be infinite or equal."""

    lower: Tensor
    upper: Tensor


class FeasibleRange(NamedTuple):
    """The limits of each value, and what becomes of a distribution's mass beyond each.

    Attributes:
        lower, upper: The limits, which may be infinite.
        is_lower_atom, is_upper_atom: Whether that mass goes to the limit (censoring). Otherwise it
            is removed (truncation).
        tolerance: Values that differ by no more than this count as equal.
    """

    lower: Tensor
    upper: Tensor
    is_lower_atom: Tensor
    is_upper_atom: Tensor
    tolerance: Tensor

    @classmethod
    def from_support(cls, support: Support, values: Tensor, tolerance: Tensor) -> Self:
        """Returns the support's bounds, in the shape of `values`."""
        fields = support.low, support.high, support.is_low_atom, support.is_high_atom
        tensors = map(ops.convert_to_tensor, (*fields, tolerance))
        return cls(*(ops.broadcast_to(tensor, ops.shape(values)) for tensor in tensors))

    def compute_cells(self, values: Tensor, support: Support) -> Interval:
        """Returns the interval of continuous values that `Support.snap` maps to each value."""
        values = ops.clip(values, self.lower, self.upper)
        centers = support.expand(values, ops, self.tolerance)
        half_widths = support.compute_half_widths(values, ops, self.tolerance)
        margin = ops.maximum(self.tolerance, ops.convert_to_tensor(support.step / 4))
        is_fixed = self.upper - self.lower <= margin
        is_lowest = is_fixed | (self.is_lower_atom & (values <= self.lower + margin))
        is_highest = is_fixed | (self.is_upper_atom & (values >= self.upper - margin))
        return Interval(
            ops.where(is_lowest, -np.inf, centers - half_widths),
            ops.where(is_highest, np.inf, centers + half_widths),
        )

    def compute_truncation(
        self, support: Support, select: Callable[[Tensor], Tensor]
    ) -> Interval | None:
        """Returns the interval to which `select`ed values are truncated, if any channel has one."""
        if not support.has_open_bounds:
            return None
        is_fixed = self.upper - self.lower <= self.tolerance
        lower = ops.where(self.is_lower_atom | is_fixed, -np.inf, support.expand(self.lower, ops))
        upper = ops.where(self.is_upper_atom | is_fixed, np.inf, support.expand(self.upper, ops))
        return Interval(select(lower), select(upper))


class LogisticMixture(NamedTuple):
    """One distribution for each value. The fields' first axis is the components.

    Its methods take an optional `truncation`, an interval on which it is renormalised.

    Reference: Salimans et al., "PixelCNN++", 2017.
    """

    logits: Tensor
    locations: Tensor
    log_scales: Tensor

    def compute_log_probability(
        self, cells: Interval, truncation: Interval | None = None
    ) -> Tensor:
        """Returns the log probability of each cell, or the log density if its ends are equal."""
        has_lower, has_upper = ops.isfinite(cells.lower), ops.isfinite(cells.upper)
        lower, upper = (
            ops.where(has_lower, cells.lower, 0.0),
            ops.where(has_upper, cells.upper, 0.0),
        )
        is_bounded = has_lower & has_upper
        has_width = is_bounded & (upper > lower)
        rates = ops.exp(-self.log_scales)
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), without cancellation.
        log_widths = ops.log(-ops.expm1(-rates * ops.where(has_width, upper - lower, 1.0)))
        factors = [
            ops.log_softmax(self.logits, axis=0),
            ops.where(has_upper, ops.log_sigmoid((upper - self.locations) * rates), 0.0),
            ops.where(has_lower, ops.log_sigmoid((self.locations - lower) * rates), 0.0),
            ops.where(has_width, log_widths, ops.where(is_bounded, -self.log_scales, 0.0)),
        ]
        log_probability = ops.logsumexp(ops.sum(ops.stack(factors), axis=0), axis=0)
        if truncation is None:
            return log_probability
        return log_probability - self.compute_log_probability(truncation)

    def to_value(self, latents: Tensor, truncation: Interval | None = None) -> Tensor:
        """Returns the quantile at the normal distribution function of each latent."""
        if len(latents.shape) > 1:  # On a CPU, XLA reduces tensors of rank 3 twenty times slower.
            flat = LogisticMixture(*(ops.reshape(field, (field.shape[0], -1)) for field in self))
            ends = None if truncation is None else Interval(*map(ops.ravel, truncation))
            return ops.reshape(flat.to_value(ops.ravel(latents), ends), ops.shape(latents))
        # float32 resolves small probabilities only, so the upper half is solved as a mirror image.
        signs = ops.where(latents > 0, -1.0, 1.0)
        mirrored = self._replace(locations=signs * self.locations)
        probabilities = compute_normal_cdf(signs * latents)
        if truncation is not None:
            start = ops.where(latents > 0, -truncation.upper, truncation.lower)
            mass = ops.exp(self.compute_log_probability(truncation))
            probabilities = mirrored._compute_cdf(start) + mass * probabilities
        return signs * mirrored._invert_cdf(probabilities)

    def to_latent(
        self, cells: Interval, noise: Tensor, truncation: Interval | None = None
    ) -> Tensor:
        """Inverts `to_value`. Standard normal `noise` selects a point inside each cell."""
        mirrored = self._replace(locations=-self.locations)
        below, above = self._compute_cdf(cells.lower), mirrored._compute_cdf(-cells.upper)
        if truncation is not None:
            below = ops.relu(below - self._compute_cdf(truncation.lower))
            above = ops.relu(above - mirrored._compute_cdf(-truncation.upper))
        mass = ops.where(
            cells.upper > cells.lower, ops.exp(self.compute_log_probability(cells)), 0.0
        )
        below, above = (
            below + mass * compute_normal_cdf(noise),
            above + mass * compute_normal_cdf(-noise),
        )
        tail = _invert_normal_cdf(ops.divide_no_nan(ops.minimum(below, above), below + above))
        return ops.where(below < above, tail, -tail)

    def _compute_cdf(self, values: Tensor) -> Tensor:
        component_cdfs = ops.sigmoid((values - self.locations) * ops.exp(-self.log_scales))
        return ops.sum(ops.softmax(self.logits, axis=0) * component_cdfs, axis=0)

    def _invert_cdf(self, probabilities: Tensor) -> Tensor:
        """Bisects between the lowest and the highest of the components' own quantiles."""
        probabilities = ops.clip(probabilities, _MIN_PROBABILITY, 1 - 1e-7)
        log_odds = ops.log(probabilities) - ops.log1p(-probabilities)
        quantiles = self.locations + ops.exp(self.log_scales) * log_odds
        weights, rates = ops.softmax(self.logits, axis=0), ops.exp(-self.log_scales)

        def bisect(_: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            lower, width = state
            middle = lower + width / 2
            cdf = ops.sum(weights * ops.sigmoid((middle - self.locations) * rates), axis=0)
            return ops.where(cdf < probabilities, middle, lower), width / 2

        lower = ops.min(quantiles, axis=0)
        state = lower, ops.max(quantiles, axis=0) - lower
        lower, width = ops.fori_loop(0, _BISECTION_STEPS, bisect, state)
        return lower + width / 2


def compute_normal_cdf(values: Tensor) -> Tensor:
    return ops.erfc(-values / math.sqrt(2)) / 2


def _invert_normal_cdf(probabilities: Tensor) -> Tensor:
    """Inverts `compute_normal_cdf` below one half. `erfinv` alone would lose the tail."""
    probabilities = ops.maximum(probabilities, _MIN_PROBABILITY)
    values = math.sqrt(2) * ops.erfinv(2 * ops.maximum(probabilities, 1e-6) - 1)
    for _ in range(4):  # Newton's method on the log probability.
        cdf = ops.maximum(compute_normal_cdf(values), 1e-37)
        density = ops.exp(-ops.square(values) / 2) / math.sqrt(2 * math.pi)
        values = ops.maximum(values + ops.log(probabilities / cdf) * cdf / density, -12.0)
    return values
