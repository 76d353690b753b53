"""The result of `sandwich`, and how it changes an answer of the fit that it came from."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxreg._arithmetic.reductions import matmul
from jaxreg._arithmetic.triangular import norm, root_or_zero
from jaxreg._distributions.multivariate_t import MultivariateT
from jaxreg._distributions.student_t import status_like
from jaxreg._inference.predictive import Prediction, Shared
from jaxreg._inference.projection import centred
from jaxreg._jax.records import record, show, static, unchecked, zero_unless
from jaxreg._model.batch import nan_unless
from jaxreg._model.marginals import Marginals
from jaxreg._model.posterior import Posterior


@record
class Sandwich(Marginals):
    """The coefficients as `T_df(coef, V M V)`, where `M` is the spread of the rows' scores."""

    coef: Float[Array, " k"]
    se: Float[Array, " k"]
    df: Float[Array, ""]
    status: Int[Array, ""]
    fit: Posterior
    """The fit that it came from."""
    _df: Float[Array, ""]
    _root: Float[Array, "k k"]  # of `M / s²`, in the fit's orthonormal basis
    _noise: Float[Array, ""]  # a spread this small beside the fit's own may be only rounding
    kind: str = static()

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.fit.names

    @property
    def intercept(self) -> bool:
        return self.fit.intercept

    def __repr__(self) -> str:
        return show(self, "coef", "se", "df", "kind")


def fit_of(result: Any) -> Any:
    return result.fit if isinstance(result, Sandwich) else result


def widened(
    factor: Float[Array, "... r k"], root: Array, noise: Array
) -> tuple[Array, Bool[Array, "... r"]]:
    """A factor of the fit's as the sandwich's, and whether each row has more than rounding left.

    A cluster's own dummy has none, since the residuals add up to zero there.
    """
    found = matmul(factor, root)
    return found, norm(found) >= noise[..., None] * norm(factor)


def _without_noise(found: Array, factor: Array, robust: Sandwich) -> Array:
    """Rows that each have a spread can have a combination with only rounding: make that exact.

    A joint test would otherwise divide by it.
    """
    factor, root = jax.lax.stop_gradient((factor, jnp.nan_to_num(robust._root)))
    sizes = norm(factor)[..., None]
    _, spans, basis = jnp.linalg.svd(factor / jnp.where(sizes > 0, sizes, 1), full_matrices=False)
    is_spanned = spans > 32 * jnp.finfo(spans.dtype).eps
    _, spreads, axes = jnp.linalg.svd(matmul(jnp.where(is_spanned[..., None], basis, 0), root))
    rank = (spreads >= robust._noise[..., None]).sum(-1)[..., None, None]
    column = jax.lax.broadcasted_iota(rank.dtype, found.shape, found.ndim - 1)
    cleaned = jnp.where(column < rank, matmul(found, axes.mT), 0)
    return jnp.where(rank < is_spanned.sum(-1)[..., None, None], cleaned, found)


@jax.jit
def robust_contrast(robust: Sandwich, law: MultivariateT) -> MultivariateT:
    own = jnp.nan_to_num(law.factor)
    factor, is_sound = widened(own, robust._root, robust._noise)
    valid = (is_sound & robust.ok[..., None])[..., None] & ~jnp.isnan(law.factor)
    factor = nan_unless(valid, _without_noise(factor, own, robust))
    return MultivariateT._of(robust._df, law.loc, factor, status=_worse(robust, law))


@jax.jit
def robust_prediction(robust: Sandwich, law: Prediction) -> Prediction:
    shared = law._shared
    basis = matmul(centred(shared.centre, shared.rows), shared.inverse.mT)
    if robust.intercept:
        level = root_or_zero(shared.level_variance)[..., None, None]
        basis = jnp.concatenate([jnp.broadcast_to(level, (*basis.shape[:-1], 1)), basis], axis=-1)
    rows, is_sound = widened(basis, robust._root, robust._noise)
    valid, k = is_sound & robust.ok[..., None] & (law.scale >= 0), rows.shape[-1]
    scale = nan_unless(valid, jnp.where(robust.ok, shared.s, 1)[..., None] * norm(rows))
    centre = shared.centre.map(lambda word: jnp.zeros((*word.shape[:-1], k), word.dtype))
    identity = jnp.broadcast_to(jnp.eye(k, dtype=rows.dtype), (*centre.high.shape, k))
    own = Shared(rows, None, centre, identity, zero_unless(False, shared.level_variance), shared.s)
    df = robust._df[..., None]
    status = status_like(df, _worse(robust, law)[..., None])
    return unchecked(Prediction, df=df, loc=law.loc, scale=scale, _status=status, _shared=own)


def _worse(robust: Sandwich, law: Any) -> Array:
    own = law._status.reshape(robust.status.shape).astype(robust.status.dtype)
    return jnp.where(robust.ok, own, robust.status)
