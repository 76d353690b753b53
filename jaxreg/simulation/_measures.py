"""The measures of a study, and their Monte Carlo errors by the delta method.

Each measure is a function of one outcome's mean and variance. So its error is that of the mean of
`linear * z + square * z²`, where `z` is the centred outcome, and nothing is assumed to be normal.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxreg.simulation._replicate import Outcome
from jaxreg.simulation._tally import Moments


class _Pair(NamedTuple):
    value: np.ndarray
    mcse: np.ndarray


class Estimate(_Pair):
    """A Monte Carlo estimate: each of a study's measures is one. It unpacks as `value, mcse`.

    Args:
        value: the estimate.
        mcse: its Monte Carlo standard error.
        replicates: how many are behind it.

    >>> def generate(key):
    ...     x = np.arange(20.0)
    ...     return x, jaxreg.Normal(1 + 0.1 * x).sample(key), [1, 0.1]
    >>> study = jaxreg.simulation.run(jax.random.key(0), generate, 100_000)
    >>> value, mcse = study.coverage
    >>> print(value.round(2), mcse.round(4), study.coverage.replicates)
    [0.95 0.95] [0.0007 0.0007] [100000 100000]
    """

    replicates: Any

    def __new__(cls, value: Any, mcse: Any, replicates: Any = None) -> Self:
        self = super().__new__(cls, value, mcse)
        self.replicates = replicates
        return self


jax.tree_util.register_pytree_node(
    Estimate, lambda self: ((*self, self.replicates), None), lambda _, leaves: Estimate(*leaves)
)


class Expansion(NamedTuple):
    value: Any
    linear: Any
    square: Any


def _mean(of: Moments) -> Expansion:
    return Expansion(of.mean, of.unit, 0 * of.unit)


def _mean_square(of: Moments) -> Expansion:
    return Expansion(of.mean**2 + _spread(of) ** 2, 2 * of.mean * of.unit, of.unit**2)


def _root_mean_square(of: Moments) -> Expansion:
    root = np.hypot(of.mean, _spread(of))
    ratio = np.where(root == 0, 0, of.unit / root)
    return Expansion(root, of.mean * ratio, of.unit * ratio / 2)


def _standard_deviation(of: Moments) -> Expansion:
    sd = _spread(of) * np.sqrt(of.count / (of.count - 1))
    return Expansion(sd, 0 * sd, np.where(sd == 0, 0, sd / (2 * of.central[..., 2, 0])))


def _spread(of: Moments) -> Any:
    return of.unit * np.sqrt(np.maximum(of.central[..., 2, 0], 0))


type Formula = Callable[[Moments], Expansion]
MEASURES: dict[str, tuple[Formula, str]] = {
    "bias": (_mean, "error"),
    "empirical_se": (_standard_deviation, "error"),
    "model_se": (_root_mean_square, "se"),
    "mse": (_mean_square, "error"),
    "coverage": (_mean, "covered"),
    "width": (_mean, "width"),
    "power": (_mean, "rejected"),
}


def estimates(own: Outcome) -> dict[str, Any]:
    """From the `Moments` of each method with itself."""
    return _every_measure(_estimate, own)


def differences(first: Outcome, second: Outcome, eps: float) -> dict[str, Any]:
    """From the `Moments` of two methods with each other, which were summed to within `eps`."""
    return _every_measure(lambda formula, a, b: _difference(formula, a, b, eps), first, second)


def _every_measure(function: Callable[..., Estimate], *moments: Outcome) -> dict[str, Any]:
    measures = {
        name: function(formula, *(getattr(of, field) for of in moments))
        for name, (formula, field) in MEASURES.items()
    }
    statistics = {
        name: function(_mean, *(of.statistics[name] for of in moments))
        for name in moments[0].statistics
    }
    return measures | {"statistics": statistics}


def _estimate(formula: Formula, of: Moments) -> Estimate:
    expansion = formula(of)
    size, (scaled,) = _in_range(expansion)
    variance = np.maximum(_covariance(formula, of, scaled, scaled), 0)
    return Estimate(
        expansion.value, size * np.sqrt(variance / (of.count - 1)), of.count.astype(int)
    )


def _difference(formula: Formula, first: Moments, second: Moments, eps: float) -> Estimate:
    value = formula(first).value - formula(second).value
    size, (a, b) = _in_range(formula(first), formula(second))
    apart = _covariance(formula, _alone(first), a, a) + _covariance(formula, _alone(second), b, b)
    variance = apart - 2 * _covariance(formula, first, a, b)
    # For methods that nearly agree the terms cancel, and what is left is no less than rounding.
    least = 4 * eps * np.abs(apart)
    variance = np.where(variance < least, np.where(value == 0, 0, least), variance)
    return Estimate(value, size * np.sqrt(variance / (first.count - 1)), first.count.astype(int))


def _covariance(formula: Formula, of: Moments, a: Expansion, b: Expansion) -> Any:
    m = np.moveaxis(of.central, (-2, -1), (0, 1))
    of_squares = m[2, 2] - m[2, 0] * m[0, 2]
    if formula is _standard_deviation:  # a sample variance also has the error of its centre
        of_squares = of_squares + 2 * m[1, 1] ** 2 / (of.count - 1)
    return a.linear * (b.linear * m[1, 1] + b.square * m[1, 2]) + a.square * (
        b.linear * m[2, 1] + b.square * of_squares
    )


def _alone(of: Moments) -> Moments:
    """Paired with itself, over the same replicates."""
    return of._replace(central=of.central[..., 0][..., np.add.outer(range(3), range(3))])


def _in_range(*expansions: Expansion) -> tuple[Any, list[Expansion]]:
    """A common size, and slopes in that unit, whose squares cannot overflow."""
    size = np.abs([slope for each in expansions for slope in each[1:]]).max(0)
    size = np.where(size == 0, 1, size)
    return size, [Expansion(e.value, e.linear / size, e.square / size) for e in expansions]
