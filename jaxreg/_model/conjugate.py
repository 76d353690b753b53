"""The normal priors on the coefficients, as users write them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxreg._arithmetic.double import Double
from jaxreg._inputs.arrays import as_numbers, as_parameters, known
from jaxreg._inputs.digits import in_two_words
from jaxreg._inputs.frames import Names, column_names, entry_names
from jaxreg._inputs.names import coefficient_names, positions
from jaxreg._jax.records import is_traced, record, replace, static, unchecked
from jaxreg._model.penalty import Penalty, as_penalty, faults_of_form
from jaxreg._model.priors import Prior, as_scalar, check_single, positive_scalar, require_of_host

FORMS = "precision", "covariance", "root"


class Penalising(Prior):
    """A prior that adds a quadratic in the coefficients to the residual sum of squares."""

    def _in_full(self, p: int, intercept: bool) -> Conjugate:
        """Over all the coefficients of a model, whose shape it is checked against."""
        raise NotImplementedError

    @property
    def _is_diagonal(self) -> bool:
        raise NotImplementedError

    def _penalty(
        self, p: int, intercept: bool, columns: Bool[Array, " p"] | None, dtype: np.dtype
    ) -> Penalty:
        full, k = self._in_full(p, intercept), p + intercept
        mean = full.mean.astype(dtype)
        lost = lax.stop_gradient(full.mean - mean.astype(jnp.result_type(full.mean))).astype(dtype)
        words = Double(mean, full._mean_low.astype(dtype) + lost)
        is_in = jnp.ones(p, bool) if columns is None else columns
        return as_penalty(
            words.map(lambda word: jnp.broadcast_to(word, k)),
            *full._form,
            jnp.pad(is_in, (int(intercept), 0), constant_values=True),
            None if full.s is None else (full.df.astype(dtype), full.s.astype(dtype)),
            has_flat_intercept=intercept and isinstance(self, Ridge),
        )


@record
class Ridge(Penalising):
    """Ridge regression: slopes `~ N(0, 1 / (ϕ precision))`, a flat intercept, and `p(ϕ) ∝ 1/ϕ`.

    Maximising `log_marginal` over the precision is REML.

    Args:
        precision: a scalar, `(p,)` for each slope's own, or a `(p, p)` matrix. A precision of 0
            leaves a slope flat, as for a fixed effect, and an infinite one holds it at 0.

    >>> print(jaxreg.fit([0, 1, 2, 3], [0, 2, 2, 4], prior=jaxreg.Ridge(1)).coef.round(3))
    [0.5 1. ]
    """

    precision: Float[Array, "..."]
    _names: Names | None = static()  # of a labelled precision

    def __init__(self, precision: ArrayLike):
        vars(self).update(precision=_as_form("precision", precision), _names=entry_names(precision))

    @property
    def _is_diagonal(self) -> bool:
        return self.precision.ndim < 2

    def _matched(self, names: Names | None, intercept: bool) -> Ridge:
        if self._names is None or names is None:
            return self
        ordered = _in_order("precision", self.precision, self._names, names)
        return replace(self, precision=ordered, _names=None)

    def _in_full(self, p: int, intercept: bool) -> Conjugate:
        if set(self.precision.shape) - {p} or self.precision.ndim > 2:
            raise ValueError(
                f"Ridge's precision must be a scalar, or cover the {p} slopes and not the "
                f"intercept. It has shape {self.precision.shape}. For a batch of priors, use "
                "jax.vmap."
            )
        slopes = self.precision if self.precision.ndim else jnp.broadcast_to(self.precision, p)
        zero = np.zeros((), slopes.dtype)
        fields: Any = dict.fromkeys([*FORMS, "s"]) | dict.fromkeys(
            ["mean", "_mean_low", "df"], zero
        )
        fields |= {"precision": jnp.pad(slopes, (int(intercept), 0)), "_names": (None, None)}
        return unchecked(Conjugate, **fields)


@record
class Conjugate(Penalising):
    """The normal-gamma prior: `β | ϕ ~ N(mean, (ϕ precision)⁻¹)`, `ϕ ~ Gamma(df/2, df s²/2)`.

    It covers all `k` coefficients, so a scalar `precision` shrinks the intercept too, which
    `Ridge` does not. Give one of `precision`, `covariance` and `root`.

    Args:
        mean: a scalar or `(k,)`, with any intercept first.
        precision: in units of `ϕ`: a scalar, a diagonal `(k,)` or a matrix `(k, k)`. A zero on the
            diagonal leaves that coefficient flat, and an infinity fixes it at its mean.
        covariance: its inverse, in units of `σ²`. Where variances may come near 0, give this
            diagonal: it has a gradient there, and a precision would overflow.
        root: `(r, k)` with independent rows, for the precision `root.T @ root`. The directions
            that it leaves out are flat, as under a spline's difference penalty.
        df: 0 for `p(ϕ) ∝ 1/ϕ`, and infinity if `σ` is known to be `s`.
        s: the prior's estimate of `σ`. It is not needed where `df` is 0.

    >>> prior = jaxreg.Conjugate(mean=0, precision=2, df=1, s=1)
    >>> print(jaxreg.fit([1, 1], [3, 5], intercept=False, prior=prior).coef.round(3))
    [2.]
    """

    mean: Float[Array, " *k"]
    precision: Float[Array, "..."] | None
    covariance: Float[Array, "..."] | None
    root: Float[Array, "r k"] | None
    df: Float[Array, ""]
    s: Float[Array, ""] | None
    _mean_low: Float[Array, " *k"]  # what rounding took off, which counts beside a shifted response
    _names: tuple[Names | None, Names | None] = static()  # of a labelled mean and form

    def __init__(
        self,
        *,
        mean: ArrayLike = 0.0,
        precision: ArrayLike | None = None,
        covariance: ArrayLike | None = None,
        root: ArrayLike | None = None,
        df: ArrayLike,
        s: ArrayLike | None = None,
    ):
        forms = zip(FORMS, (precision, covariance, root), strict=True)
        given = [(form, value) for form, value in forms if value is not None]
        if len(given) != 1:
            raise TypeError(
                "Give one of precision=, covariance= and root=, as in "
                "Conjugate(precision=0.1, df=2, s=1)."
            )
        ((form, value),), (centre,) = given, as_parameters(mean=mean)
        array = _as_form(form, value)
        if centre.ndim > 1 or len({*centre.shape, *array.shape[-1:]}) > 1:
            raise ValueError(
                f"mean must be a scalar, or have an entry for each coefficient, as {form} has. "
                f"Got shapes {centre.shape} and {array.shape}."
            )
        require_of_host(mean, abs(known(centre)) < np.inf, "The prior's mean must be finite.")
        freedom = as_scalar("df", df)
        require_of_host(df, known(freedom) >= 0, "df must be 0, positive or infinite.")
        if s is None and (is_traced(df) or np.asarray(df) != 0):
            raise TypeError("Give s=, the prior's estimate of σ. Only df=0 needs none.")
        vars(self).update(
            dict.fromkeys(FORMS) | {form: array},
            mean=centre,
            df=freedom,
            s=None if s is None else positive_scalar("s", s),
            _mean_low=jnp.asarray(in_two_words(as_numbers(mean, "mean"), centre.dtype).low),
            _names=(entry_names(mean), (column_names if form == "root" else entry_names)(value)),
        )

    @property
    def _form(self) -> tuple[str, Array]:
        return next((form, vars(self)[form]) for form in FORMS if vars(self)[form] is not None)

    @property
    def _is_diagonal(self) -> bool:
        return self._form[1].ndim < 2

    def _matched(self, names: Names | None, intercept: bool) -> Conjugate:
        if self._names == (None, None) or names is None:
            return self
        wanted, (of_mean, of_form) = coefficient_names(names, len(names), intercept), self._names
        labelled = {"mean": of_mean, "_mean_low": of_mean, self._form[0]: of_form}
        changes = {
            field: _in_order(field, getattr(self, field), found, tuple(wanted))
            for field, found in labelled.items()
            if found
        }
        return replace(self, _names=(None, None), **changes)

    def _in_full(self, p: int, intercept: bool) -> Conjugate:
        check_single(self.df)
        (form, array), k = self._form, p + intercept
        if {*self.mean.shape, *array.shape[-1:]} - {k}:
            flat = (
                " For a flat intercept, start it with a column of zeros." if form == "root" else ""
            )
            raise ValueError(
                f"The prior must cover all {k} coefficients, with any intercept first. Its mean "
                f"has shape {self.mean.shape} and its {form} {array.shape}.{flat}"
            )
        return self


@record
class _ForEvidence(Conjugate):
    def _penalty(self, *model: Any) -> Penalty:  # type: ignore[override]
        return super()._penalty(*model)._replace(is_for_evidence=True)


def for_evidence(prior: Prior, n: int) -> Prior:
    """The same prior, for a fit of `n` rows of which only `log_marginal` will be read.

    A `σ` that is held far below the residuals spoils float32's coefficients long before its
    evidence. Only a prior with more `df` than there are rows can hold it so.
    """
    if isinstance(prior, Conjugate) and (is_traced(prior.df) or (np.asarray(prior.df) > n).any()):
        return unchecked(_ForEvidence, **vars(prior))
    return prior


def is_diagonal(prior: Prior) -> bool:
    return isinstance(prior, Penalising) and prior._is_diagonal


def _as_form(form: str, value: Any) -> Array:
    (array,) = as_parameters(**{form: value})
    if form == "root" and (array.ndim != 2 or len(array) > array.shape[1]):
        raise ValueError(
            "root must have shape (r, k): a column for each coefficient, and independent rows, so "
            f"no more rows than columns. Got {array.shape}. Of stacked penalties, keep the rows of "
            "diag(S) @ Vt from their SVD for which S is not zero."
        )
    if form != "root" and (array.ndim > 2 or len(set(array.shape)) > 1):
        raise ValueError(
            f"{form} must be a scalar, a diagonal or a square matrix. Got shape {array.shape}."
        )
    if not isinstance(value, jax.Array):
        for message, is_so in faults_of_form(form, known(array)).items():
            require_of_host(value, ~is_so, message)
    return array


def _in_order(field: str, array: Array, found: Names, wanted: Names) -> Array:
    at = np.array(positions(wanted, found, "The prior"))
    return array[:, at] if field == "root" else array[np.ix_(*[at] * array.ndim)]
