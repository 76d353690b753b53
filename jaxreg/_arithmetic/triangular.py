"""Scale factors: matrices `F` that stand for `F @ F.T`, with any leading batch axes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg._arithmetic.double import power_of_two_above
from jaxreg._arithmetic.low_rank import LowRank
from jaxreg._arithmetic.reductions import largest, total


@jax.jit
def norm(vectors: Float[Array, "... r"]) -> Float[Array, "..."]:
    """With no overflow, and a zero gradient at zero."""
    unit = power_of_two_above(largest(jnp.abs(vectors)))
    return unit * root_or_zero(total((vectors / unit[..., None]) ** 2))


def root_or_zero(square: Array) -> Array:
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


@jax.jit
def checked_cholesky(matrix: Float[Array, "*batch k k"]) -> Float[Array, "*batch k k"]:
    """NaN unless the matrix is symmetric and positive definite."""
    size = jnp.sqrt(jnp.abs(jnp.diagonal(matrix, axis1=-2, axis2=-1)))
    slack = jnp.finfo(matrix.dtype).eps ** 0.5 * size[..., None] * size[..., None, :]
    symmetric = (jnp.abs(matrix - matrix.mT) <= slack).all((-2, -1), keepdims=True)
    return jnp.where(symmetric, jnp.linalg.cholesky(matrix), jnp.nan)


def cholesky_and_inverse(
    matrix: Float[Array, "*batch k k"],
) -> tuple[Float[Array, "*batch k k"], Float[Array, "*batch k k"]]:
    """The lower factor and its inverse, from the lower triangle alone."""
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return lower, inverted(lower)


def inverted(lower: Float[Array, "*batch k k"]) -> Float[Array, "*batch k k"]:
    """Row by row, which keeps `L⁻¹ L` near the identity. By columns, only `L L⁻¹` would be."""
    return lax.linalg.triangular_solve(lower, identities(lower), left_side=False, lower=True)


def identities(like: Float[Array, "*batch k k"]) -> Float[Array, "*batch k k"]:
    return jnp.broadcast_to(jnp.eye(like.shape[-1], dtype=like.dtype), like.shape)


def triangular_root(
    factor: Float[Array, "*batch k r"],
) -> tuple[Float[Array, "*batch k k"], Bool[Array, " *batch"]]:
    """An upper triangular `R` with `R'R = F F'`, and whether the rows of `F` are independent.

    If they are not, `R` is the identity.
    """
    k, r = factor.shape[-2:]
    if r < k:
        factor = jnp.pad(factor, [(0, 0)] * (factor.ndim - 1) + [(0, k - r)])
    # Householder's method is accurate for each column of F alone only with the large ones first.
    fixed = lax.stop_gradient(factor)
    sizes = norm(fixed)
    order = jnp.argsort(-largest(jnp.abs(fixed) / sizes[..., None], axis=-2))[..., None, :]

    def root_of(factor: Array) -> Array:
        return qr(jnp.take_along_axis(factor, order, axis=-1).mT)[1]

    remainders = jnp.abs(jnp.diagonal(root_of(fixed), axis1=-2, axis2=-1))
    regular = (remainders > 32 * jnp.finfo(factor.dtype).eps * sizes).all(-1)
    identity = jnp.broadcast_to(jnp.eye(k, max(k, r), dtype=factor.dtype), factor.shape)
    return root_of(jnp.where(regular[..., None, None], factor, identity)), regular


@jax.custom_jvp
def qr(matrix: Array) -> tuple[Array, Array]:
    return tuple(jnp.linalg.qr(matrix))  # type: ignore[return-value]


@qr.defjvp
def _qr_rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    """JAX's own rule multiplies at the default precision, which on a GPU is 10 bits."""
    with jax.default_matmul_precision("highest"):
        return jax.jvp(lambda matrix: tuple(jnp.linalg.qr(matrix)), primals, tangents)


def whiten(
    root: Float[Array, "*batch k k"], vectors: Float[Array, "... k"]
) -> Float[Array, "... k"]:
    """Solve `root' z = vector`, with the vectors' leading axes broadcast against the batch."""

    def solve(root: Array, vector: Array) -> Array:
        return jax.scipy.linalg.solve_triangular(root, vector, trans=1)

    with jax.numpy_rank_promotion("allow"):
        return jnp.vectorize(solve, signature="(k,k),(k)->(k)")(root, vectors)


def times(
    factor: Float[Array, "*batch k r"] | LowRank, vectors: Float[Array, "... r"]
) -> Float[Array, "... k"]:
    with jax.numpy_rank_promotion("allow"):
        if isinstance(factor, LowRank):
            return factor.diagonal * vectors + times(factor.left, times(factor.right, vectors))
        return jnp.einsum("...kr,...r->...k", factor, vectors, precision=lax.Precision.HIGHEST)
