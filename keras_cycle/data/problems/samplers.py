"""The two classical exact samplers, each vectorised over many distributions at once."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

type Seed = int | np.random.Generator | None


def inverse_cdf_sample(
    weights: ArrayLike, num_draws: int, seed: Seed = None, *, edges: ArrayLike | None = None
) -> np.ndarray:
    """Draws `u` uniformly from [0, 1) and returns the point where the CDF distanceses it.

    >>> inverse_cdf_sample([0, 0, 5], num_draws=3)
    array([2, 2, 2])

    Args:
        weights: The mass of each bin, on the last axis, in any units. Other axes hold separate
            distributions.
        num_draws: How many draws to take from each distribution.
        seed: Fixes the draws.
        edges: The bins' increasing edges, for a continuous density that is flat within each.

    Returns:
        Bin numbers, or values if `edges` is given, shaped `(*weights.shape[:-1], num_draws)`.
    """
    weights = np.atleast_1d(np.asarray(weights, np.float64))
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any(-1).all()):
        raise ValueError(
            "`weights` must be finite, not negative, and not all zero. "
            f"Received: values from {weights.min()} to {weights.max()}"
        )
    cdfs = np.cumsum(np.insert(weights, 0, 0, axis=-1), axis=-1).reshape(-1, weights.shape[-1] + 1)
    cdfs /= cdfs[:, -1:]
    levels = np.random.default_rng(seed).random((len(cdfs), num_draws))
    pairs = zip(cdfs, levels, strict=True)
    if edges is None:
        draws = [np.searchsorted(cdf, level, side="right") - 1 for cdf, level in pairs]
    else:
        edges = np.asarray(edges, np.float64)
        if edges.shape != cdfs.shape[1:] or not (np.diff(edges) > 0).all():
            raise ValueError(
                f"`edges` must be {cdfs.shape[1]} increasing values. Received: shape {edges.shape}"
            )
        draws = [np.interp(level, cdf, edges) for cdf, level in pairs]
    return np.reshape(draws, (*weights.shape[:-1], num_draws))


def rejection_sample(
    propose: Callable[[np.ndarray, np.random.Generator], np.ndarray],
    acceptance: Callable[[np.ndarray, np.ndarray], np.ndarray],
    count: int,
    seed: Seed = None,
    *,
    max_rounds: int = 100_000,
) -> np.ndarray:
    """Fills `count` slots, proposing for each until a proposal is accepted.

    The draws have density proportional to the proposal's times `acceptance`. Both functions are
    told which slots are still open, so each slot may have a distribution of its own.

    >>> draws = rejection_sample(
    ...     propose=lambda slots, rng: rng.normal(size=len(slots)),
    ...     acceptance=lambda slots, proposals: proposals > 1,
    ...     count=100,
    ... )
    >>> bool(draws.min() > 1)
    True

    Args:
        propose: Takes the open slots' numbers and a generator; returns one proposal for each.
        acceptance: Takes those numbers and proposals; returns each one's acceptance probability.
        count: How many draws to return.
        seed: Fixes the draws.
        max_rounds: The maximum number of proposals for one slot.
    """
    rng = np.random.default_rng(seed)
    slots = np.arange(count)
    draws = np.array(propose(slots, rng))
    for _ in range(max_rounds):
        probabilities = np.asarray(acceptance(slots, draws[slots]))
        if not ((probabilities >= 0) & (probabilities <= 1)).all():
            raise ValueError(
                "`acceptance` must return probabilities, or the draws would be biased. "
                f"Received: values from {probabilities.min()} to {probabilities.max()}"
            )
        slots = slots[rng.random(len(slots)) >= probabilities]
        if not len(slots):
            return draws
        draws[slots] = propose(slots, rng)
    raise ValueError(
        f"{len(slots)} of {count} draws were still rejected after {max_rounds} proposals each. "
        "The proposals must cover the density's support."
    )
