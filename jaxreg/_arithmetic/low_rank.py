"""A square matrix that is too large to store: a diagonal, plus a product of two thin ones."""

from __future__ import annotations

from jaxtyping import Array, Float

from jaxreg._jax.records import record


@record
class LowRank:
    """`diag(diagonal) + left @ right`. `matmul` and `times` take it in place of a matrix."""

    diagonal: Float[Array, "*batch k"]
    left: Float[Array, "*batch k r"]
    right: Float[Array, "*batch r k"]

    @property
    def mT(self) -> LowRank:
        return LowRank(self.diagonal, self.right.mT, self.left.mT)

    T = mT
