"""Every form of a normal prior as one: a diagonal of precisions, and perhaps a matrix beside it.

The diagonal holds whatever is flat or fixed, so the matrix never has to.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import exact_gram, matmul, total
from jaxreg._arithmetic.triangular import cholesky_and_inverse, norm, qr
from jaxreg._jax.records import choose, zero_unless
from jaxreg._least_squares.accuracy import STANDARD_ERRORS
from jaxreg._least_squares.factor import identity_like
from jaxreg._model.priors import Faults, is_positive, log_scale_integral
from jaxreg._special.stirling import log_gamma_ratio

# Where a sum of squares stands for `df s²`, it takes at most this df, so that a known σ has one.
MOST_DF = 2.0**40

_NEGATIVE = "{} must not be negative or NaN."
_MATRIX_FAULTS = {
    "precision": (
        "precision must be a symmetric positive definite matrix, by a margin that its rounding "
        "leaves intact. Conjugate takes a singular penalty D.T @ D as root=D, and an inverse as "
        "covariance=."
    ),
    "covariance": (
        "covariance must be a symmetric positive definite matrix, by a margin that its rounding "
        "leaves intact. Add a little to its diagonal."
    ),
    "root": (
        "root must be finite, and its rows independent by a margin that its rounding leaves "
        "intact. Drop the rows that are zero, or that the others imply."
    ),
}


class Matrix(NamedTuple):
    """The part of the precision that is not diagonal."""

    precision: Double  # (k, k)
    rank: Float[Array, ""]
    log_root: Float[Array, ""]  # half the log of the product of its eigenvalues that are not 0
    covered: Float[Array, " k"]  # the diagonal of the projection on its range
    basis: Float[Array, "k r"] | None  # of that range, where the projection is not diagonal
    form: str
    rounding: Float[Array, "k k"]  # of each entry as it was given; for a root, of each column
    sensitivity: Any  # of `log_root` to those entries; for a root, what they do to it


class Penalty(NamedTuple):
    """Safe to compute with, even where it has faults. Arrays cover all `k` coefficients."""

    mean: Double
    # The diagonal is `strength / spread`: a ratio, so that neither 0 nor ∞ needs an infinity.
    strength: Float[Array, " k"]
    spread: Float[Array, " k"]
    matrix: Matrix | None
    is_in: Bool[Array, " k"]
    scale: tuple[Array, Array] | None  # `df` and `s`, unless `df` is known to be 0
    has_flat_intercept: bool  # if that is known without looking, and the mean is 0 too
    faults: Faults
    is_for_evidence: bool = False  # if so, nobody will read the coefficients

    @property
    def flat(self) -> Float[Array, " k"]:
        """The diagonal of the projection on the flat directions."""
        free = (self.is_in & (self.strength == 0)).astype(self.strength.dtype)
        return free - self.matrix.covered if self.matrix else free

    @property
    def n_flat(self) -> Float[Array, ""]:
        free = total((self.is_in & (self.strength == 0)).astype(self.strength.dtype))
        return free - self.matrix.rank if self.matrix else free

    def flat_square(self, vector: Float[Array, " k"]) -> Float[Array, ""]:
        """The squared length of its projection on the flat directions."""
        if self.matrix is None or self.matrix.basis is None:
            return total(self.flat * vector**2)
        return total(vector**2) - total(matmul(vector, self.matrix.basis) ** 2)

    def shares(self, weight: Array) -> tuple[Double, Array, Array]:
        """Of the data's `weight` and of the prior in the level, and its variance over `σ²`."""
        spread, strength = self.spread[0], self.strength[0]
        if self.has_flat_intercept:
            spread, strength = jnp.ones_like(weight), jnp.zeros_like(weight)
        whole = weight * spread + strength
        whole = jnp.where(whole > 0, whole, 1)
        of_data, of_prior = weight * spread / whole, strength / whole
        rest = Double.of(jnp.ones_like(whole)) - of_prior  # which keeps an offset's digits
        return choose(of_prior < 0.5, rest, Double.of(of_data)), of_prior, spread / whole

    def variance(self, rss: Array, n: Array, unit: Array) -> tuple[Array, Array]:
        """The posterior's `df` and `s²`, from a penalised `rss` on `n` df, both in `unit`."""
        if self.scale is None:
            return n, rss / jnp.where(n > 0, n, 1)
        df, s = self.scale
        finite = jnp.where(df < jnp.inf, df, 1)
        whole = jnp.where(n + finite > 0, n + finite, 1)
        own = (s / unit) ** 2
        return n + df, jnp.where(df < jnp.inf, rss / whole + own * (finite / whole), own)

    def excess(self, rss: Array, n: Array, variance: Array) -> Array:
        """By how much the squared residuals exceed the posterior's `variance`, and at least 1.

        The rounding of a column moves a result in proportion to them, whatever `σ` is said to be.
        """
        if self.scale is None:
            return jnp.ones_like(rss)
        return jnp.fmax(rss / jnp.maximum(n, 1) / variance, 1)

    def log_scale_integral(self, root_rss: Array, n: Array, s: Array) -> Array:
        """The evidence, less the determinants. `s` is the posterior's."""
        improper = log_scale_integral(jnp.where(n > 0, n, 1), s)
        if self.scale is None:
            return improper
        df, guess = self.scale
        finite = jnp.where(is_positive(df) & (n + df > 0), df, 1 + jnp.abs(n))
        # The T density of `y`, in a form that does not cancel when `df` is large.
        square = (root_rss / guess) ** 2
        of_t = log_gamma_ratio(finite / 2, n / 2) - (n + finite) / 2 * jnp.log1p(square / finite)
        proper = jnp.where(df < jnp.inf, of_t, -square / 2)
        return jnp.where(df > 0, proper - n * jnp.log(math.sqrt(2 * math.pi) * guess), improper)

    def rounding_error(self, coef: Array, se: Array, s: Array) -> Array:
        """About how far the prior's own rounding moves the evidence, or a result in its `se`."""
        if self.matrix is None:
            return jnp.zeros_like(s)
        matrix, (coef, se, s) = self.matrix, lax.stop_gradient((coef, se, s))
        gap = (coef - self.mean.high) / s
        if matrix.form == "root":
            return matrix.sensitivity + norm(matrix.rounding * jnp.hypot(gap, se / s))
        pull = gap if matrix.form == "precision" else matmul(matrix.precision.high, gap)
        return norm((matrix.rounding * (matrix.sensitivity - pull[:, None] * pull[None])).ravel())


def as_penalty(
    mean: Double,
    form: str,
    given: Array,
    is_in: Array,
    scale: tuple[Array, Array] | None,
    has_flat_intercept: bool,
) -> Penalty:
    """`given` is the prior's parameter of this `form`, in the type that it came in."""
    dtype, matrix = mean.high.dtype, None
    is_finite = jnp.isfinite(mean.high)
    faults = {"The prior's mean must be finite.": (is_in & ~is_finite).any()}
    if given.ndim < 2:
        diagonal = jnp.broadcast_to(given.astype(dtype), is_in.shape)
        faults[_NEGATIVE.format(form)] = (is_in & ~(diagonal >= 0)).any()
    else:
        diagonal, matrix, is_sound = _split(form, given, is_in, dtype)
        faults[_MATRIX_FAULTS[form]] = ~is_sound
    is_infinite = diagonal == jnp.inf
    usable = is_in & (diagonal >= 0) & ~is_infinite
    pair = jnp.where(usable, diagonal, 1), jnp.where(is_in & is_infinite, 0, 1).astype(dtype)
    strength, spread = pair[::-1] if form == "covariance" else pair
    if scale is not None:
        df, s = scale
        faults["The prior's df must be 0, positive or infinite."] = ~(df >= 0)
        faults["The prior's s must be positive and finite."] = ~is_positive(s)
        scale = jnp.where(df >= 0, df, 1), jnp.where(is_positive(s), s, 1)
    mean = zero_unless(is_in & is_finite, mean)
    return Penalty(mean, strength, spread, matrix, is_in, scale, has_flat_intercept, faults)


def flat_and_fixed(form: str, diagonal: Any) -> tuple[Any, Any]:
    """The coefficients that a precision or a covariance leaves flat, and those that it fixes."""
    is_zero, is_infinite = diagonal == 0, diagonal == np.inf
    return (is_infinite, is_zero) if form == "covariance" else (is_zero, is_infinite)


def faults_of_form(form: str, given: Any) -> Faults:
    """Those that show before the model is known."""
    if given.ndim < 2:
        return {_NEGATIVE.format(form): ~(given >= 0)}
    return {_MATRIX_FAULTS[form]: ~_is_sound(form, given)}


@functools.partial(jax.jit, static_argnums=0)
def _is_sound(form: str, given: Array) -> Array:
    return _split(form, given, jnp.ones(given.shape[1], bool), given.dtype)[2]


def _split(form: str, given: Array, is_in: Array, dtype: np.dtype) -> tuple[Array, Matrix, Array]:
    """The diagonal in the same form, the rest, and whether that is sound."""
    eps = max(float(jnp.finfo(kind).eps) for kind in (given.dtype, dtype))
    given = given.astype(dtype)
    if form == "root":
        return jnp.zeros(is_in.shape, dtype), *_of_root(jnp.where(is_in[None], given, 0), eps)
    diagonal, identity = jnp.diagonal(given), identity_like(given)
    is_coupled = is_in & ~jnp.logical_or(*flat_and_fixed(form, diagonal))
    both = is_coupled[:, None] & is_coupled[None]
    matrix, is_sound = _of_square(form, jnp.where(both, given, identity), both, eps)
    is_zero = is_in & (diagonal == 0)
    is_sound &= ~(
        (is_zero[:, None] | is_zero[None]) & is_in[:, None] & is_in[None] & (given != 0)
    ).any()
    flat = 0 if form == "precision" else jnp.inf
    return jnp.where(is_coupled, flat, diagonal), matrix, is_sound


def _of_square(form: str, given: Array, counts: Array, eps: float) -> tuple[Matrix, Array]:
    """`given` has the identity's entries except where it `counts`."""
    identity, averaged = identity_like(given), (given + given.T) / 2
    fixed = lax.stop_gradient(averaged)
    trial = cholesky_and_inverse(fixed)[1]
    inverse = matmul(trial.T, trial)
    rounding, sizes = jnp.where(counts, eps * fixed, 0), jnp.sqrt(jnp.diagonal(fixed))
    # An inverse is symmetric only to its rounding times its condition number.
    slack = eps**0.5 + 8 * total(jnp.diagonal(rounding * inverse))
    is_sound = (norm((rounding * inverse).ravel()) < STANDARD_ERRORS) & (
        jnp.abs(given - given.T) <= jnp.minimum(slack, 0.1) * sizes[:, None] * sizes[None]
    ).all()
    averaged = jnp.where(is_sound, averaged, identity)
    with jax.default_matmul_precision("highest"):
        lower, root = cholesky_and_inverse(averaged)
    log_root = jnp.log(jnp.diagonal(lower)).sum()
    if form == "precision":
        precision = Double.of(averaged)
    else:
        precision, log_root = exact_gram(root), -log_root
    covered = jnp.diagonal(counts).astype(given.dtype)
    errors = zero_unless(is_sound, (rounding, inverse))
    return Matrix(
        zero_unless(counts, precision), covered.sum(), log_root, covered, None, form, *errors
    ), is_sound


def _of_root(root: Array, eps: float) -> tuple[Matrix, Array]:
    (r, k), fixed = root.shape, lax.stop_gradient(root)
    Q, R = jnp.linalg.qr(fixed.T)
    inverse = lax.linalg.triangular_solve(R, identity_like(R), left_side=True)
    error = eps * norm((norm(fixed)[:, None] * inverse).ravel())
    is_sound = error < STANDARD_ERRORS
    root = jnp.where(is_sound, root, jnp.eye(r, k, dtype=root.dtype))
    log_root = jnp.log(jnp.abs(jnp.diagonal(qr(root.T)[1]))).sum()
    Q, *errors = zero_unless(is_sound, (Q, eps * norm(fixed.T), error))
    rank = jnp.asarray(r, root.dtype)
    return Matrix(exact_gram(root), rank, log_root, total(Q**2), Q, "root", *errors), is_sound
