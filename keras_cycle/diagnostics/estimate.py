"""A number with its standard error."""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A value estimated from a sample of cases.

    >>> print(Estimate.from_mean([1.0, 2.0, 3.0, 4.0]))
    2.50 ± 0.65
    """

    value: float
    standard_error: float

    @classmethod
    def from_mean(cls, values: ArrayLike, groups: np.ndarray | None = None) -> Estimate:
        """Estimates the mean of one value per case."""
        return cls.from_ratio(values, np.ones(np.shape(values)), groups)

    @classmethod
    def from_ratio(
        cls, numerators: ArrayLike, denominators: ArrayLike, groups: np.ndarray | None = None
    ) -> Estimate:
        """Estimates the ratio of two sums over cases, with a cluster-robust standard error.

        Args:
            numerators: One value per case.
            denominators: One value per case. If they sum to zero, the estimate is NaN.
            groups: One label per case. Only cases with different labels count as independent.
        """
        numerators, denominators = np.asarray(numerators, float), np.asarray(denominators, float)
        total = denominators.sum()
        if not total:
            return cls(math.nan, math.nan)
        value = numerators.sum() / total
        influences = (numerators - value * denominators) / total
        if groups is not None:
            influences = np.bincount(np.unique(groups, return_inverse=True)[1], influences)
        count = len(influences)
        variance = np.square(influences).sum() * count / (count - 1) if count > 1 else math.nan
        return cls(float(value), math.sqrt(variance))

    def sqrt(self) -> Estimate:
        """Returns the square root, with its standard error by the delta method."""
        root = math.sqrt(self.value)
        return Estimate(root, self.standard_error / (2 * root) if root else 0.0)

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        if not 0 < self.standard_error < math.inf:
            return f"{self.value:.4g}"
        decimals = 1 - math.floor(math.log10(self.standard_error))
        if 0 <= decimals <= 6:
            return f"{self.value:.{decimals}f} ± {self.standard_error:.{decimals}f}"
        return f"{self.value:.4g} ± {self.standard_error:.2g}"
