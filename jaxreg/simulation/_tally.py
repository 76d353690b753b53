"""Running moments of a study's outcomes: by block on the device, and in float64 on the host."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._arithmetic.double import power_of_two_above
from jaxreg._least_squares.status import Status
from jaxreg.simulation._replicate import Outcome

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

NONE = np.iinfo(np.int32).max


class Block(NamedTuple):
    counts: Int[Array, " statuses"]
    firsts: Int[Array, " statuses"]  # the earliest replicate with each status
    defined: Int[Array, " numbers"]  # how many replicates are behind each number
    sums: Float[Array, "6 numbers"]  # a centre, a unit, and sums of the first four powers in it


def tally_block(outcomes: Outcome, index: Array, wanted: Bool[Array, " block"]) -> Block:
    has_status = wanted[None] & (
        outcomes.status[None] == np.arange(len(Status), dtype=np.int8)[:, None]
    )
    values = jnp.concatenate([a.reshape(len(index), -1).T for a in jax.tree.leaves(outcomes[1:])])
    ok = wanted[None] & ~jnp.isnan(values)
    defined = ok.sum(1, dtype=jnp.int32)
    centre = jnp.where(ok, values, 0).sum(1) / jnp.maximum(defined, 1).astype(values.dtype)
    offsets = jnp.where(ok, values - centre[:, None], 0)
    unit = power_of_two_above(jnp.abs(offsets).max(1))
    powers = [((offsets / unit[:, None]) ** order).sum(1) for order in range(1, 5)]
    firsts = jnp.where(has_status, index.astype(jnp.int32)[None], NONE).min(1)
    return Block(
        has_status.sum(1, dtype=jnp.int32), firsts, defined, jnp.stack([centre, unit, *powers])
    )


@dataclasses.dataclass(frozen=True)
class Tally:
    """`powers[j]` sums `((value - centre) / unit) ** j` over the replicates where it is defined."""

    counts: np.ndarray
    firsts: np.ndarray
    centre: np.ndarray
    unit: np.ndarray
    powers: np.ndarray

    @staticmethod
    def empty(numbers: int) -> Tally:
        counts, zeros = np.zeros(len(Status), int), np.zeros(numbers)
        return Tally(counts, counts + NONE, zeros, zeros + 1, np.zeros((5, numbers)))

    def add(self, block: Any) -> Tally:
        centre, unit, *powers = np.asarray(block.sums, float)
        count, is_first = np.asarray(block.defined, float), self.powers[0] == 0
        own_centre = np.where(is_first, centre, self.centre)
        own_unit = np.where(is_first, np.maximum(unit, np.abs(centre) * 1e-16), self.unit)
        centre = np.where(count > 0, centre, own_centre)
        wider = np.maximum.reduce([own_unit, unit, np.abs(centre - own_centre)])
        ours = _moved(self.powers, own_unit / wider, 0)
        theirs = _moved([count, *powers], unit / wider, (centre - own_centre) / wider)
        return Tally(
            self.counts + block.counts,
            np.minimum(self.firsts, block.firsts),
            own_centre,
            wider,
            ours + theirs,
        )

    def moments(self) -> np.ndarray:
        """The count, mean, standard deviation, skewness and kurtosis of each number."""
        count = self.powers[0]
        mean = self.powers[1] / count
        _, _, second, third, fourth = _moved(self.powers / count, 1, -mean)
        sd = np.sqrt(np.maximum(second, 0))
        shape = np.where(sd > 0, [third / sd**3, fourth / sd**4], [[0], [1]])
        return np.stack([count, self.centre + self.unit * mean, self.unit * sd, *shape])


def _moved(powers: Any, scale: Any, shift: Any) -> np.ndarray:
    """Sums of powers of `scale * x + shift`, from those of `x`."""
    return np.array(
        [
            sum(math.comb(n, j) * scale**j * powers[j] * shift ** (n - j) for j in range(n + 1))
            for n in range(5)
        ]
    )
