"""A square matrix that is too large to store: a diagonal, plus a product of two thin ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
        xp: Any = np if isinstance(self.diagonal, np.ndarray) else jnp
        with jax.default_matmul_precision("highest"):
            product = self.left @ self.right
        on_diagonal = xp.broadcast_to(xp.eye(product.shape[-1], dtype=bool), product.shape)
        return xp.where(on_diagonal, product + self.diagonal[..., None], product)
