"""Words for a failed fit: the cause, where it lies, and the remedy."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._inputs.arrays import USE_FLOAT64
from jaxreg._inputs.data import Data, Given
from jaxreg._inputs.digits import is_wider, on_host
from jaxreg._jax.records import is_traced, replace
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.status import Status
from jaxreg._model.batch import compiled
from jaxreg._model.conjugate import Penalising
from jaxreg._model.penalty import MOST_DF
from jaxreg._model.posterior import Posterior, penalty_of
from jaxreg._model.priors import GPrior
from jaxreg._model.wide import WideFactor, most_flat
from jaxreg._report.table import listing

_MEND_VALUES = "Fill the values in, or leave those rows out with mask=."
_MEND_WEIGHTS = (
    "Row i has variance sigma² / weights[i], so a weight is positive, or 0 to leave it out."
)
_UNPLACED = {
    Status.NON_FINITE: (
        "The data hold NaN or an infinity, or their sums overflow. Leave bad rows out with mask=, "
        "and rescale huge values."
    ),
    Status.NEGATIVE_WEIGHT: f"A weight is negative. {_MEND_WEIGHTS}",
}
_TRUST = "If float32 values are exact as they stand, pass them as float64."


class FitError(ValueError):
    """A fit that failed on values that Python could see. `status` says how.

    Args:
        status: the fault, as a `Status`.
        message: its cause, its place and the remedy.

    >>> try:
    ...     jaxreg.fit([1, 1, 1, 1], [1.0, 3.5, 4.0, 6.5])
    ... except jaxreg.FitError as error:
    ...     print(error.status.name)
    RANK_DEFICIENT
    """

    def __init__(self, status: Status, message: str):
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return FitError, (self.status, str(self))


def raise_if_failed(post: Posterior, given: Given | None = None) -> None:
    """Raise for one concrete fit, or for a fault in the design that many responses share."""
    status = post._nearest("status")
    if is_traced(status) or (given is None and status.ndim):
        return
    codes, rows = np.asarray(status), given and given.rows
    if not codes.any() or is_traced(post):
        return
    if given is not None:
        _check_exact_fits(post, given, np.flatnonzero(codes == Status.EXACT_FIT))
    if np.isin(codes, (Status.OK, Status.EXACT_FIT)).any():
        return
    if rows and codes.ndim:
        if np.ndim(rows.row_weights(np)) == 2:
            return
        post, rows = post[int(codes.argmax())], rows._replace(y=rows.y[:, codes.argmax()])
        if not _lies_in_design(post, rows):
            return
    raise FitError(Status(int(post.status)), explain(post, rows))


def _check_exact_fits(post: Posterior, given: Given, exact: np.ndarray) -> None:
    """Float64 data on the host can show a residual that float32 has rounded away."""
    rows = given.rows
    if (
        not len(exact)
        or given.eps[1].any()
        or given.eps[0].any()
        or not is_wider(rows.y, given.dtype)
    ):
        return
    weights, n = rows.row_weights(np), len(rows.y)
    is_in = np.ones(n, bool) if weights is None else weights != 0
    is_in = np.broadcast_to(is_in.reshape(n, -1), (n, post.status.size))
    for j in exact:
        one = post[int(j)] if post.status.ndim else post
        X = np.asarray(rows.X, float)[is_in[:, j]][:, np.asarray(one.columns)]
        y = rows.y.reshape(len(rows.y), -1)[is_in[:, j], j].astype(float)
        A, b = (X - X.mean(0), y - y.mean()) if post.intercept else (X, y)
        scale = np.abs(A).max(0)
        slopes = np.linalg.lstsq(A / scale, b)[0] / scale
        if np.abs(b - A @ slopes).max() > 1e-12 * (np.abs(y) + np.abs(X) @ np.abs(slopes)).max():
            which = f" of response {j}" if post.status.ndim else ""
            message = f"float32 is too coarse for these data: it hides the residuals{which}."
            raise FitError(Status.IMPRECISE, f"{message} {USE_FLOAT64}")


def raise_unless_ok(post: Posterior) -> None:
    """For uses that need a proper posterior, which an exact fit does not have."""
    if not post.ok:
        raise FitError(Status(int(post.status)), explain(post))


def explain(post: Posterior, data: Data | None = None, names: Sequence[str] | None = None) -> str:
    """Why one concrete fit is not `ok`. `names` are those of the predictors."""
    names = names or post._labels.predictors
    labels = _labels(names, post._p)
    if fault := _fault_of_prior(post):
        return fault
    match status := Status(int(post.status)):
        case Status.NON_FINITE | Status.NEGATIVE_WEIGHT:
            if (
                absent := np.asarray(post.moments._sums.is_absent) & np.asarray(post.columns)
            ).any():
                return (
                    f"These moments come from a fit that left out {_columns(absent, labels)}. Pass "
                    "the same columns=, or take them from jaxreg.moments."
                )
            if data and (reason := explain_rows(status, data, names, post.s.dtype, post.columns)):
                return reason
            return _UNPLACED[status]
        case Status.TOO_FEW_ROWS if penalty := penalty_of(post):
            return (
                f"There are too few rows: {float(post.moments.count):g} count, and the prior is "
                f"flat in {float(penalty.n_flat):g} directions. Add rows, or give the prior "
                "positive precisions and a positive df."
            )
        case Status.TOO_FEW_ROWS:
            return (
                f"There are too few rows: {float(post.moments.count):g} count, for "
                f"{int(post.columns.sum()) + post.intercept} coefficients and the error variance. "
                "Add rows, drop predictors, or use a jaxreg.Ridge or jaxreg.Conjugate prior."
            )
        case Status.RANK_DEFICIENT if isinstance(post._factor, WideFactor):
            return _flat_in_wide(post, most_flat(len(post._factor.slack)), labels)
        case Status.RANK_DEFICIENT:
            return _dependent(post, labels)
        case Status.EXACT_FIT:
            return (
                "The fit is exact: no residual is left to estimate the error variance from, so the "
                "posterior is improper. Check that y is not constant, or computed from X."
            )
        case _:
            return _imprecise(post, labels)


def explain_rows(
    status: Status,
    data: Data,
    names: Sequence[str] | None,
    dtype: np.dtype,
    columns: Any = True,
    first_row: int = 0,
) -> str:
    """Where the values or the weights are at fault; empty if they are not."""

    def rows(flags: np.ndarray) -> str:
        return listing(
            (first_row + np.flatnonzero(flags.reshape(len(flags), -1).any(1))).tolist(), "row"
        )

    if status == Status.NEGATIVE_WEIGHT:
        negative = np.asarray(data.row_weights(np)) < 0
        return (
            f"A weight is negative in {rows(negative)}. {_MEND_WEIGHTS}" if negative.any() else ""
        )
    labels, bad = _labels(names, data.X.shape[1]), _non_finite_entries(data, dtype, columns)
    places = [
        f"{name} ({rows(flags)}{f'; {_columns(flags.any(0), labels)}' if name == 'X' else ''})"
        for name, flags in bad.items()
        if flags.any()
    ]
    if not places:
        return ""
    reason = f"There is NaN or an infinity in {' and '.join(places)}. {_MEND_VALUES}"
    if dtype == np.float32 and any((np.abs(np.asarray(a, float)) > 3e38).any() for a in data[:2]):
        return f"{reason} If they were finite but beyond 3e38: {USE_FLOAT64}"
    return reason


def _labels(names: Sequence[str] | None, p: int) -> list[str]:
    return [repr(name) for name in names or range(p)]


def _columns(flags: np.ndarray, labels: Sequence[str]) -> str:
    return listing([labels[j] for j in np.flatnonzero(flags).tolist()], "column")


def _non_finite_entries(data: Data, dtype: np.dtype, columns: Any) -> dict[str, np.ndarray]:
    n, given = len(data.X), data.row_weights(np)
    weights = np.ones((n, 1)) if given is None else np.reshape(given, (n, -1))
    bad = [
        ~(np.abs(np.asarray(a, float)) <= float(np.finfo(dtype).max)) for a in (*data[:2], weights)
    ]
    return {
        "X": bad[0] & (weights != 0).any(1, keepdims=True) & np.asarray(columns),
        "y": bad[1].reshape(n, -1) & (weights != 0),
        "weights": bad[2],
    }


def _fault_of_prior(post: Posterior) -> str | None:
    if not isinstance(post.prior, Penalising | GPrior):
        return None
    faults, is_blurred, swamps = jax.device_get(_examine_prior(post))
    narrow = f" If float32 is the cause: {USE_FLOAT64}" if post.s.dtype == np.float32 else ""
    for message, is_so in faults.items():
        if is_so:
            return message + narrow if "rounding" in message else message
    is_lost = swamps and int(post.status) in (Status.RANK_DEFICIENT, Status.NON_FINITE)
    if is_lost or (post.status == Status.IMPRECISE and is_blurred):
        has_root = getattr(post.prior, "root", None) is not None
        other = "" if has_root else ", or give a penalty D.T @ D as Conjugate's root=D"
        return (
            "The rounding of the prior's matrix is not small beside the answer. Weaken its "
            f"strongest directions{other}.{narrow}"
        )
    return None


@compiled
def _examine_prior(post: Any) -> tuple[dict[str, Any], Any, Any]:
    """Its faults; whether its rounding is too much for this fit; and whether it hides a column."""
    if not (penalty := penalty_of(post)):
        return post.prior._checked(post.s.dtype)[1], False, False
    if not penalty.matrix:
        return penalty.faults, False, False
    sums, eps = post.moments._sums, jnp.finfo(post.s.dtype).eps
    sizes = sums.x.unit * accuracy.model_squares(sums, post.intercept)[0] ** 0.5
    noise = eps * jnp.diagonal(penalty.matrix.precision.high)[post.intercept :] ** 0.5
    swamps = sums.y_is_finite & ((sizes > 0) & ~(noise < 1e-3 * sizes)).any()
    factor, rest = post._factor, slice(1 - post.intercept, None)
    s = (factor.rss / jnp.minimum(post._df, MOST_DF)) ** 0.5
    coef, se = (
        jnp.append(factor.intercept, factor.slopes),
        s * jnp.append(*factor.variances()) ** 0.5,
    )
    error = penalty.rounding_error(coef[rest], se[rest], s)
    return penalty.faults, error >= accuracy.STANDARD_ERRORS, swamps


@compiled
def _examine(post: Posterior) -> dict[str, Any]:
    """What the verdicts say of the data."""
    moments, intercept = post.moments, post.intercept
    sums = moments._sums
    factor, is_wide = post._factor, isinstance(post._factor, WideFactor)
    if not is_wide:
        factor = replace(factor, inverse=factor.inverse * sums.x.unit[None])
    return {
        "floor": accuracy.noise(sums.x, sums, intercept),
        "xx": None if is_wide else sums.for_model(intercept)[0],
        "underflows": ~(
            accuracy.is_clear_of_underflow(sums.x, sums)
            & accuracy.is_clear_of_underflow(sums.y, sums)
        ),
        "blurred": ~accuracy.sharp_columns(sums, factor, intercept),
    }


def _remedy(post: Posterior) -> str | None:
    """For data that came in a narrow type."""
    if post.s.dtype == np.float32:
        return USE_FLOAT64
    sums = post.moments._sums
    return _TRUST if max(np.max(sums.x.eps, initial=0), np.max(sums.y.eps)) > 1e-10 else None


def _dependent(post: Posterior, labels: Sequence[str]) -> str:
    found, kept = jax.device_get(_examine(post)), np.asarray(post._factor.columns)
    j, xx = int((np.asarray(post.columns) & ~kept).argmax()), on_host(found["xx"])
    mend = 'pass columns="independent", or use a Ridge or Conjugate prior'
    mend = "or strengthen the prior" if isinstance(post.prior, Penalising) else mend
    if_rounded = f" If float32 is the cause: {remedy}" if (remedy := _remedy(post)) else ""
    if found["floor"][j] == 0:
        return f"Column {labels[j]} of X is zero in every row that counts. Drop it, {mend}."
    if post.intercept and xx[j, j] <= found["floor"][j]:
        return (
            f"Column {labels[j]} of X is constant, to within rounding, so it repeats the "
            f"intercept. Drop it, or the intercept: intercept=False, or 0 + in a formula."
            + if_rounded
        )
    size = np.sqrt(np.where(kept[:j], np.diag(xx)[:j], np.inf))
    shares = np.abs(np.linalg.lstsq(xx[:j, :j] / size / size[:, None], xx[:j, j] / size)[0])
    partners = shares > 1e-3 * max(shares.max(initial=0), xx[j, j] ** 0.5)
    others = _columns(partners, labels) if partners.any() else "the columns before it"
    others += " and the intercept" if post.intercept else ""
    return (
        f"Column {labels[j]} of X is, to within rounding, a linear function of {others}, so their "
        f"coefficients cannot be told apart. Drop one of them, {mend}.{if_rounded}"
    )


def _flat_in_wide(post: Posterior, most: int, labels: Sequence[str]) -> str:
    penalty = penalty_of(post)
    assert penalty
    flat = np.asarray(penalty.flat)[post.intercept :] > 0
    cause = (
        f"a fit with so few rows and more columns can have only {most} such"
        if flat.sum() > most
        else "the rows cannot tell those slopes from each other, the intercept or a nearly flat one"
    )
    return (
        f"The prior is flat on {_columns(flat, labels)} of X, and {cause}. Drop some, or give them "
        "a precision."
    )


def _imprecise(post: Posterior, labels: Sequence[str]) -> str:
    found, sums = jax.device_get(_examine(post)), post.moments._sums
    if post.intercept and not sums.suits_intercept:
        return (
            "These moments come from a fit without an intercept, and are too coarse for a model "
            "with one. Take them from jaxreg.moments."
        )
    if isinstance(post._factor, WideFactor) and sums.y.square[0] > 0:
        return (
            f"The prior is too vague for {post.s.dtype} with more columns than rows: rounding "
            f"would show in the answer. Raise its precision. {_remedy(post) or ''}".strip()
        )
    if not (remedy := _remedy(post)):
        return "The data, the prior or the answer lie at the limits of float64. Rescale them."
    if sums.y.square[0] == 0:
        cause = "y is constant, as far as it can tell. Check y"
    elif found["underflows"]:
        cause = "some values are too small for it. Rescale them"
    elif found["blurred"].any():
        cause = (
            f"rounding blurs {_columns(found['blurred'], labels)} of X, which little sets apart "
            "from the others or from a constant. Centre the data before they become float32, pass "
            'columns="independent"'
        )
    else:
        has_own = getattr(post.prior, "s", None) is not None
        scale = "the residuals, or the prior's s" if has_own else "the residuals"
        cause = f"rounding is not small beside {scale}. Centre X and y before they become float32"
    return f"float32 is too coarse for these data: {cause}, or use float64. {remedy}"


def _lies_in_design(post: Posterior, data: Data) -> bool:
    if post.status == Status.NON_FINITE:
        bad = _non_finite_entries(data, post.s.dtype, post.columns)
        return bool(bad["X"].any() or bad["weights"].any())
    return int(post.status) != Status.IMPRECISE or bool(_examine(post)["blurred"].any())
