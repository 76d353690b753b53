"""Words for a failed fit: the cause, where it lies, and the remedy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxreg._inputs.data import Data
from jaxreg._jax.records import is_traced
from jaxreg._least_squares import rank
from jaxreg._least_squares.tangents import solve_sums
from jaxreg._model import rounding
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Conjugate
from jaxreg._model.status import FitError, Status
from jaxreg._report.table import listing

USE_FLOAT64 = (
    "Turn float64 on, at the start of the program, and pass float64 data: "
    'jax.config.update("jax_enable_x64", True)'
)
_MEND_VALUES = "Fill the values in, or leave those rows out with mask=."
_MEND_WEIGHTS = (
    "Row i has variance sigma² / weights[i], so a weight is positive, or 0 to leave it out."
)
_UNPLACED = {
    Status.NON_FINITE: (
        "The data hold NaN or an infinity, or their sums overflow, or the prior's values are "
        "not valid. Leave bad rows out with mask=, and rescale huge values."
    ),
    Status.NEGATIVE_WEIGHT: f"A weight is negative. {_MEND_WEIGHTS}",
}
_NOT_FAILURES = (Status.OK, Status.EXACT_FIT)


def raise_if_failed(
    post: Posterior, data: Data | None = None, names: Sequence[str] | None = None
) -> None:
    """Raise for one concrete fit, or for a fault in the design that many responses share."""
    if is_traced(post) or (data is None and post.status.ndim):
        return
    codes = np.asarray(post.status)
    if not codes.ndim:
        if int(codes) not in _NOT_FAILURES:
            raise FitError(Status(int(codes)), explain(post, data, names))
    elif data is not None and not np.isin(codes, _NOT_FAILURES).any():
        i = int(codes.argmax())
        member = jax.tree.map(lambda leaf: leaf[i], post)
        if _lies_in_design(member, data):
            raise_if_failed(member, data._replace(y=data.y[:, i]), names)


def raise_unless_ok(post: Posterior) -> None:
    """For uses that need a proper posterior, which an exact fit does not have."""
    if not post.ok:
        raise FitError(Status(int(post.status)), explain(post))


def explain(post: Posterior, data: Data | None = None, names: Sequence[str] | None = None) -> str:
    """Why one concrete fit is not `ok`. `names` are those of the predictors."""
    labels, single = _labels(names, post._p), rounding.is_single(post.coef)
    match status := Status(int(post.status)):
        case Status.NON_FINITE | Status.NEGATIVE_WEIGHT:
            return (data and explain_rows(status, data, names)) or _UNPLACED[status]
        case Status.TOO_FEW_ROWS:
            return (
                f"There are too few rows: {float(post.moments.count):g} count, for {post._k} "
                "coefficients and the error variance. Add rows, drop predictors, or use a "
                "jaxreg.Conjugate prior."
            )
        case Status.RANK_DEFICIENT:
            return _dependent(post, labels, f" If float32 is the cause: {USE_FLOAT64}" * single)
        case Status.EXACT_FIT:
            return (
                "The fit is exact: no residual is left to estimate the error variance from, so the "
                "posterior is improper. Check that y is not constant, or computed from X."
            )
        case _:
            return _imprecise(post, labels, single)


def explain_rows(
    status: Status, data: Data, names: Sequence[str] | None, first_row: int = 0
) -> str:
    """Where the values or the weights are at fault; empty if they are not."""

    def rows(flags: np.ndarray) -> str:
        return listing((first_row + np.flatnonzero(flags)).tolist(), "row")

    if status == Status.NEGATIVE_WEIGHT:
        negative = np.asarray(data.row_weights()) < 0
        return (
            f"A weight is negative in {rows(negative)}. {_MEND_WEIGHTS}" if negative.any() else ""
        )
    labels = _labels(names, data.X.shape[1])
    places = [
        f"{name} ({rows(bad.any(1))}{f'; {_columns(bad.any(0), labels)}' if name == 'X' else ''})"
        for name, bad in _non_finite_entries(data).items()
        if bad.any()
    ]
    overflowed = rounding.is_single(data.X) and any(np.isinf(np.asarray(a)).any() for a in data[:2])
    overflow = f" If they were finite but beyond 3e38: {USE_FLOAT64}" * overflowed
    return (
        f"There is NaN or an infinity in {' and '.join(places)}. {_MEND_VALUES}{overflow}"
        if places
        else ""
    )


def _labels(names: Sequence[str] | None, p: int) -> list[str]:
    return [repr(name) for name in names or range(p)]


def _columns(flags: np.ndarray, labels: Sequence[str]) -> str:
    return listing([labels[j] for j in np.flatnonzero(flags).tolist()], "column")


def _non_finite_entries(data: Data) -> dict[str, np.ndarray]:
    given = data.row_weights()
    weights = np.ones(len(data.X)) if given is None else np.asarray(given)
    arrays: dict[str, Any] = {
        "X": data.X,
        "y": data.y.reshape(len(data.X), -1),
        "weights": weights[:, None],
    }
    return {name: ~np.isfinite(a) & (weights != 0)[:, None] for name, a in arrays.items()}


@jax.jit
def _examine(post: Posterior) -> dict[str, Any]:
    prior = post.prior._for_model(post._k, post.coef.dtype)[0]
    sums = prior._with_sums(post.moments._sums, post.intercept)
    factor, noise = solve_sums(post.intercept, sums), rank.noise(sums)[:-1]
    size = (sums.norms() if post.intercept else sums.uncentred_norms())[:-1]
    return {
        "dependent": ~rank.independent(sums, factor),
        "constant": sums.norms()[:-1] <= noise,
        "zero": noise == 0,
        "shares": abs(factor.root / factor.root.diagonal()[:, None]) * size[None, :],
        "blurred": ~rounding.sharp_columns(
            rounding.roundings(post.moments._sums, sums.unit), factor
        ),
        "underflows": ~rounding.is_clear_of_underflow(sums),
        "flat": sums.norms()[-1] == 0,
    }


def _dependent(post: Posterior, labels: Sequence[str], if_rounded: str) -> str:
    found = jax.device_get(_examine(post))
    j = int(found["dependent"].argmax())
    mend = "strengthen the prior" if isinstance(post.prior, Conjugate) else "use a Conjugate prior"
    if found["zero"][j]:
        return f"Column {labels[j]} of X is zero in every row that counts. Drop it, or {mend}."
    if post.intercept and found["constant"][j]:
        return (
            f"Column {labels[j]} of X is constant, to within rounding, so it repeats the "
            "intercept. Drop it, or the intercept: intercept=False, or 0 + in a formula."
            + if_rounded
        )
    shares = found["shares"][j, : j + 1]
    partners = shares[:j] > 1e-3 * shares.max()
    others = _columns(partners, labels) if partners.any() else "the columns before it"
    return (
        f"Column {labels[j]} of X is, to within rounding, a linear function of {others}"
        f"{' and the intercept' * post.intercept}, so their coefficients cannot be told apart. "
        f"Drop one of them, or {mend}.{if_rounded}"
    )


def _imprecise(post: Posterior, labels: Sequence[str], single: bool) -> str:
    found = jax.device_get(_examine(post))
    if post.intercept and not post.moments._suits_intercept:
        return (
            "These moments come from a fit without an intercept, and are too coarse for a model "
            "with one. Take them from jaxreg.moments."
        )
    if not single:
        return "The data, the prior or the answer lie at the limits of float64. Rescale them."
    if found["flat"]:
        cause = "y is constant, as far as it can tell. Check y"
    elif found["underflows"]:
        cause = "some values are too small for it. Rescale them"
    elif found["blurred"].any():
        cause = (
            f"rounding blurs {_columns(found['blurred'], labels)} of X, which little sets apart "
            "from the others or from a constant. Centre the data before they become float32"
        )
    else:
        cause = (
            "rounding is not small beside the residuals. Centre X and y before they become float32"
        )
    return f"float32 is too coarse for these data: {cause}, or use float64. {USE_FLOAT64}"


def _lies_in_design(member: Posterior, data: Data) -> bool:
    if member.status == Status.NON_FINITE:
        bad = _non_finite_entries(data)
        return bool(bad["X"].any() or bad["weights"].any())
    if member.status == Status.IMPRECISE:
        return rounding.is_single(member.coef) and bool(_examine(member)["blurred"].any())
    return True
