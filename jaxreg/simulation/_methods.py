"""What a study reads from the result of a method."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxreg._distributions.multivariate_t import MultivariateT
from jaxreg._distributions.student_t import TFamily
from jaxreg._inputs.arrays import as_floats
from jaxreg._inputs.names import coefficient_names
from jaxreg._least_squares.status import Status

type Methods = Mapping[str, Callable[..., Any]]


class Reading(NamedTuple):
    """One method's answer for each estimand."""

    status: Int[Array, ""]
    coef: Float[Array, " k"]
    se: Float[Array, " k"]
    lower: Float[Array, " k"]
    upper: Float[Array, " k"]


def as_methods(methods: Any) -> Methods:
    if methods is None:
        return {}
    is_dict = isinstance(methods, Mapping) and len(methods) > 0
    if not is_dict or not all(isinstance(n, str) and callable(f) for n, f in methods.items()):
        raise TypeError(
            "methods must be a dict from names to functions, as in "
            '{"plain": lambda key, replicate: jaxreg.fit(replicate.X, replicate.y)}.'
        )
    return dict(methods)


def read(name: str, result: Any, level: float, k: int) -> Reading:
    """Of a posterior, a distribution of the `k` estimands, or anything that looks like a fit."""
    if isinstance(result, MultivariateT):
        result = result.marginals
    if isinstance(result, TFamily):
        coef, se = (jnp.broadcast_to(a, result.shape) for a in (result.loc, result.scale))
        status = getattr(result, "_status", None)
    elif all(hasattr(result, field) for field in ("coef", "se", "interval")):
        coef, se, status = result.coef, result.se, getattr(result, "status", None)
    else:
        raise TypeError(
            f"The method {name!r} must return a posterior, a StudentT or a Normal of the "
            f"estimands, or something with coef, se and interval(level). Got "
            f"{type(result).__name__}. For an estimate and its error, return Normal(estimate, se)."
        )
    lower, upper = result.interval(level)
    named = {"coef": coef, "se": se, "lower": lower, "upper": upper}
    coef, se, lower, upper = arrays = list(map(jnp.atleast_1d, as_floats(**named)))
    for field, array in zip(named, arrays, strict=True):
        if array.shape != (k,):
            raise ValueError(
                f"The method {name!r} gave {field} of shape {array.shape}, but true_coef has "
                f"shape ({k},). Every method must estimate each entry of true_coef. To pick some "
                "coefficients of a fit, return jaxreg.contrast(post, L)."
            )
    # A column that is out is taken to be 0 for certain, so its interval is that one point.
    lower, upper = (jnp.where((se == 0) & jnp.isnan(end), coef, end) for end in (lower, upper))
    is_usable = (jnp.isfinite(coef) & (se >= 0) & (lower <= upper)).all()
    return Reading(_status(status, is_usable), coef, se, lower, upper)


def estimand_names(names: Sequence[str] | None, results: Sequence[Any], k: int) -> list[str]:
    """Those given, or else those of a result that is a whole fit."""
    given = [names] if isinstance(names, str) else names
    if given is not None and len(given) == k:
        return [str(name) for name in given]
    fits = [result for result in results if isinstance(getattr(result, "intercept", None), bool)]
    if fits:
        own = next(filter(None, (getattr(fit, "names", None) for fit in fits)), None)
        intercept = fits[0].intercept
        return coefficient_names(own if given is None else given, k - intercept, intercept)
    if given is not None:
        raise ValueError(f"names must have {k} entries, as true_coef has. Got {len(given)}.")
    return [f"estimand {j + 1}" for j in range(k)]


def _status(reported: Any, is_usable: Array) -> Array:
    """A result that fails without a `Status` of its own counts as `NON_FINITE`."""
    code = jnp.where(is_usable, Status.OK.value, Status.NON_FINITE.value).astype(jnp.int8)
    if not isinstance(reported, jax.Array) or reported.dtype == bool:
        return code
    worst = reported.max().astype(jnp.int32)
    return jnp.where((worst > 0) & (worst < len(Status)), worst.astype(jnp.int8), code)
