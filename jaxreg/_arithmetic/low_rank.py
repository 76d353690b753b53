"""A square matrix that is too large to store: a diagonal, plus a product of two thin ones."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax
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

    def dense(self) -> Float[Array, "*batch k k"]:
        """The matrix itself. Of NumPy arrays it is NumPy's, and keeps their type."""
        if isinstance(self.diagonal, np.ndarray):
            xp, product = np, self.left @ self.right
        else:
            xp, product = jnp, jnp.matmul(self.left, self.right, precision=lax.Precision.HIGHEST)
        identity = np.eye(product.shape[-1], dtype=bool)
        return xp.where(
            np.broadcast_to(identity, product.shape), product + self.diagonal[..., None], product
        )
