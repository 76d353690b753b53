"""Cholesky's factor of a matrix of products, with Householder's method behind it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg._arithmetic.reductions import largest, matmul, total
from jaxreg._arithmetic.triangular import cholesky_and_inverse, identities, qr, times
from jaxreg._jax.elementwise import anywhere
from jaxreg._least_squares import accuracy


def checked_root(
    gram: Float[Array, "*batch k k"], terms: int
) -> tuple[Float[Array, "*batch k k"], Float[Array, "*batch k k"], Bool[Array, " *batch"]]:
    """The lower factor, its inverse, and whether sums of so many `terms` leave them accurate."""
    (lower, inverse), squares = cholesky_and_inverse(gram), _diagonal(gram)
    loss = largest(total(inverse**2 * squares[..., None, :]))
    holds = accuracy.design_holds(loss, accuracy.sum_error(terms, gram.dtype))
    return lower, inverse, holds & accuracy.in_range(squares).all(-1)


def low_rank_distance(
    factor: Float[Array, "*batch k r"], own: Float[Array, "*batch k"], x: Float[Array, "... k"]
) -> tuple[Float[Array, "..."], Float[Array, " *batch"]]:
    """`x' S⁻¹ x` and half of `log det S`, for `S = diag(own²) + F F'`, in time linear in `k`.

    The first is the residual of a ridge regression of `x / own` on `F / own`.
    """
    own, (k, r) = jnp.where(own > 0, own, 1), factor.shape[-2:]
    design, target = factor / own[..., None], x / jnp.broadcast_to(own, x.shape)
    products = matmul(design.mT, design)
    identity = identities(products)

    def by_products() -> tuple[Array, Array]:
        lower, inverse, _ = checked_root(products + identity, k)
        slopes = times(inverse.mT, times(inverse, times(design.mT, target)))
        return ((target - times(design, slopes)) ** 2).sum(-1) + (slopes**2).sum(-1), lower

    def by_reflections() -> tuple[Array, Array]:
        Q, R = qr(jnp.concatenate([design, identity], axis=-2))
        longer = jnp.pad(target, [(0, 0)] * (x.ndim - 1) + [(0, r)])
        return ((longer - times(Q, times(Q.mT, longer))) ** 2).sum(-1), R

    holds = checked_root(lax.stop_gradient(products + identity), k)[2]
    square, root = lax.cond(anywhere(~holds), by_reflections, by_products)
    return square, jnp.log(own).sum(-1) + jnp.log(jnp.abs(_diagonal(root))).sum(-1)


def _diagonal(matrices: Array) -> Array:
    return jnp.diagonal(matrices, axis1=-2, axis2=-1)
