"""Running moments of a study's outcomes: by call on the device, and in float64 on the host.

Each number of an outcome is tallied for each ordered pair of methods, over the replicates where
both have it. A method paired with itself gives its own moments. Each pair has its own centres and
units, since one method's values may be wild just where the other fails.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxreg._arithmetic.double import power_of_two_above
from jaxreg._arithmetic.reductions import largest_magnitude, reduce_each
from jaxreg._least_squares.status import Status
from jaxreg.simulation._replicate import Outcome

# The powers (i, j) of a pair that the errors of means and variances need; (j, i) follows from the
# reversed pair. Each group shares a loop, and a GPU has no room for all eight in one.
_GROUPS = ((0, 0), (1, 0), (2, 0), (3, 0)), ((4, 0), (1, 1), (2, 1), (2, 2))
_I, _J = np.concatenate(_GROUPS).T
_ORDERS = np.arange(5)
_BINOMIAL = np.array([[math.comb(n, j) for j in _ORDERS] for n in _ORDERS])
_RUN = 256  # no float32 sum takes more terms than this one after another
MOST_FAILURES_LISTED = 32


class Sums(NamedTuple):
    """Of powers of `z = (value - centre) / unit`."""

    centre: Any  # (numbers, methods, methods): of the first method, where both have a value
    unit: Any
    powers: Any  # (numbers, methods, methods, 8)


class Tally(NamedTuple):
    """As `Sums`, where `powers[number, a, b, i, j]` sums `z[a, b] ** i * z[b, a] ** j`."""

    centre: np.ndarray
    unit: np.ndarray
    powers: np.ndarray
    counts: np.ndarray  # by method and status
    failed: dict[tuple[int, Status], list[int]]  # the earliest replicates, by method and status

    @staticmethod
    def empty(layout: Outcome) -> Tally:
        methods = len(layout.status)
        numbers = sum(leaf.size for leaf in jax.tree.leaves(_tallied(layout))) // methods
        shape = numbers, methods, methods
        powers, counts = np.zeros((*shape, 5, 5)), np.zeros((methods, len(Status)), int)
        return Tally(np.zeros(shape), np.ones(shape), powers, counts, {})

    @property
    def replicates(self) -> int:
        return int(self.counts[0].sum())

    def add(self, sums: Sums, status: np.ndarray) -> Tally:
        """With the next replicates, whose `sums` have a first axis over the devices."""
        powers = np.zeros((*sums.powers.shape[:-1], 5, 5))
        powers[..., _J, _I] = sums.powers.swapaxes(-2, -3)
        powers[..., _I, _J] = sums.powers
        pairs = zip(self[:3], (sums.centre, sums.unit, powers), strict=True)
        with np.errstate(all="ignore"):  # an infinite value gives NaN
            centre, unit, powers = _merged(*(np.concatenate([a[None], b]) for a, b in pairs))
        counts, failed = self.counts.copy(), dict(self.failed)
        for method, codes in enumerate(status.T):
            places = np.flatnonzero(codes)
            counts[method] += np.bincount(codes[places], minlength=len(Status))
            counts[method, Status.OK] += len(codes) - len(places)
            for code in map(Status, set(codes[places].tolist())):
                new = self.replicates + np.flatnonzero(codes == code)[:MOST_FAILURES_LISTED]
                listed = failed.get((method, code), []) + new.tolist()
                failed[method, code] = listed[:MOST_FAILURES_LISTED]
        return Tally(centre, unit, powers, counts, failed)


class Moments(NamedTuple):
    """Of one method's values, over the replicates that it shares with another."""

    count: Any
    mean: Any
    unit: Any
    central: Any  # [..., i, j], in units: the mean of its own power i times the other's power j


def sums_of(outcomes: Outcome, wanted: Bool[Array, " block"]) -> Sums:
    count, methods = outcomes.status.shape
    leaves = [a.reshape(count, methods, -1).T for a in jax.tree.leaves(_tallied(outcomes))]
    values = jnp.where(wanted[None, None], jnp.concatenate(leaves), jnp.nan)
    values = jnp.pad(values, [(0, 0), (0, 0), (0, -count % _RUN)], constant_values=jnp.nan)
    values = lax.optimization_barrier(values)
    first, second = values[:, :, None], values[:, None]
    both = ~jnp.isnan(first) & ~jnp.isnan(second)
    total, defined = _in_runs([jnp.where(both, first, 0), both.astype(values.dtype)])
    centre = jnp.where(jnp.isfinite(total), total / jnp.maximum(defined, 1), 0)[..., None]
    unit = power_of_two_above(largest_magnitude(jnp.where(both, first - centre, 0), -1))
    centre, scale = lax.optimization_barrier((centre, 1 / unit[..., None]))
    own = (first - centre) * scale
    other = (second - centre.swapaxes(1, 2)) * scale.swapaxes(1, 2)
    powers = [
        _in_runs([jnp.where(both, own**i * other**j, 0) for i, j in group]) for group in _GROUPS
    ]
    return Sums(centre[..., 0], unit, jnp.moveaxis(jnp.concatenate(powers), 0, -1))


def moments_of(tallies: list[Tally], layout: Outcome, a: Any, b: Any) -> Outcome:
    """`Moments` of the methods `a`, each paired with its entry of `b`.

    Their axes are the conditions, the pairs, and then those of the field.
    """
    arrays = zip(*(tally[:3] for tally in tallies), strict=True)
    centre, unit, powers = (np.stack(each)[:, :, a, b] for each in arrays)
    count = powers[..., 0, 0]
    raw = powers / count[..., None, None]
    own, other = _affine_powers(1, -raw[..., 1, 0]), _affine_powers(1, -raw[..., 0, 1])
    central = own @ raw @ other.swapaxes(-1, -2)
    whole = [v.swapaxes(1, 2) for v in (count, centre + unit * raw[..., 1, 0], unit, central)]
    leaves, structure = jax.tree.flatten(_tallied(layout))
    ends = np.cumsum([math.prod(leaf.shape[1:]) for leaf in leaves])

    def field(leaf: Any, end: int) -> Moments:
        parts = (v[:, :, end - math.prod(leaf.shape[1:]) : end] for v in whole)
        return Moments(*(v.reshape(v.shape[:2] + leaf.shape[1:] + v.shape[3:]) for v in parts))

    return jax.tree.unflatten(structure, map(field, leaves, ends, strict=True))


def _in_runs(terms: list[Array]) -> Array:
    """The sum of each along its last axis, in one loop and in short runs."""
    runs = [term.reshape(*term.shape[:-1], -1, _RUN) for term in terms]
    return jnp.stack(reduce_each(runs, lax.add, -1)).sum(-1)


def _tallied(outcome: Outcome) -> Outcome:
    return outcome._replace(status=None, coef=None)  # type: ignore[arg-type]


def _merged(centres: np.ndarray, units: np.ndarray, powers: np.ndarray) -> tuple[np.ndarray, ...]:
    """Along the first axis, about a common centre and in a unit that keeps every `z` small."""
    counts, plain = powers[..., 0, 0], powers.sum(0)
    centre = np.take_along_axis(centres, counts.argmax(0)[None], 0)[0]
    units, gaps = (np.where(counts > 0, a, 0) for a in (units, centres - centre))
    unit = np.maximum(units, np.abs(gaps)).max(0, initial=np.finfo(float).tiny)
    change = _affine_powers(units / unit, gaps / unit)
    merged = (change @ powers @ change.swapaxes(-1, -2).swapaxes(-3, -4)).sum(0)
    # An infinite value would turn the count and the infinite total into NaN.
    merged[..., 0, 0] = plain[..., 0, 0]
    return centre, unit, np.where(np.isinf(plain), plain, merged)


def _affine_powers(scale: Any, shift: np.ndarray) -> np.ndarray:
    """The matrix that takes powers 0 to 4 of `z` to those of `scale * z + shift`."""
    scales, shifts = (np.asarray(a)[..., None] ** _ORDERS for a in (scale, shift))
    return _BINOMIAL * scales[..., None, :] * shifts[..., np.abs(_ORDERS[:, None] - _ORDERS)]
