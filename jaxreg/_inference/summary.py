"""The coefficient table."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreg._inference.hypotheses import overall_test
from jaxreg._inference.likelihood import fit_statistics
from jaxreg._inference.robust import Sandwich, fit_of
from jaxreg._inference.sandwich import MESSAGES
from jaxreg._inputs.formula_fits import takes_formula_fits
from jaxreg._jax.records import is_traced, replace
from jaxreg._least_squares.status import Status
from jaxreg._model.diagnosis import explain
from jaxreg._model.posterior import (
    Posterior,
    as_posterior,
    labels_of,
    mask_of_columns,
    n_predictors,
    names_of,
    status_counts,
)
from jaxreg._model.priors import Reference
from jaxreg._report.table import (
    Table,
    digits_to_show,
    interval_headings,
    listing,
    long_form,
    number,
    tail_area,
)


@takes_formula_fits
def summary(
    post: Posterior | Sandwich, names: Sequence[str] | None = None, *, level: float = 0.95
) -> Table:
    """A table that prints as text, shows as HTML in a notebook and has `.to_frame()`.

    Args:
        post: a fit, a batch of them, or the result of `sandwich`.
        names: of the predictors. By default those of the frame that was fitted.
        level: the mass in the intervals.

    >>> jaxreg.summary(jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 7.0]), ["dose"])
    Linear regression on 4 rows, reference prior
    <BLANKLINE>
    term          coef      se    2.5%  97.5%        t       p
    Intercept  -0.7500  0.8979  -4.613  3.113  -0.8353   0.491
    dose         1.850  0.3279  0.4393  3.261    5.642  0.0300
    <BLANKLINE>
    s = 0.7331 on 2 df
    R² = 0.9409, adjusted 0.9113
    F = 31.84 on 1 and 2 df, p = 0.0300
    """
    result, post = post, as_posterior(fit_of(post))
    if is_traced((result.coef, result.se, result.status)):
        raise TypeError("summary needs concrete numbers. Call it outside jit, vmap and grad.")
    labels = names_of(post, names)
    numbers = result.coef, result.se, *result.interval(level), result.t, result.log_p_values
    coef, se, lower, upper, t, log_p = map(np.asarray, numbers)
    p = np.exp(log_p.astype(float))
    ends = dict(zip(interval_headings(level), (lower, upper), strict=True))
    columns = long_form(post.status.shape, "term", labels, coef=coef, se=se, **ends, t=t, p=p)
    if responses := labels_of(post).responses:
        columns = {
            "member": columns["member"],
            "response": np.array(responses, object)[columns["member"]],
        } | columns
    shown = dict.fromkeys(["coef", *ends], digits_to_show(t))
    prior = "reference" if isinstance(post.prior, Reference) else type(post.prior).__name__
    model = f"sandwich ({result.kind})" if isinstance(result, Sandwich) else f"{prior} prior"
    if post.status.ndim:
        return Table(
            f"{post.status.size:,} linear regressions, {model}",
            columns,
            _batch_notes(post, result.status, labels),
            shown,
            ["p"],
        )
    title = f"Linear regression on {number(float(post.moments.count))} rows, {model}"
    return Table(title, columns, _notes(result, post, labels), shown, ["p"])


def _reason(post: Posterior, status: Any, labels: list[str]) -> str:
    """A sandwich can fail where its fit has not."""
    if not int(post.status):
        return MESSAGES[Status(int(status))]
    return explain(post, names=labels[post.intercept :])


def _batch_notes(post: Posterior, status: Any, labels: list[str]) -> list[str]:
    notes = [status_counts(replace(post, status=status))]
    for at in map(tuple, np.argwhere(np.asarray(status))[:1].tolist()):
        reason = _reason(post[at], status[at], labels)
        notes.append(f"The first to fail is member {', '.join(map(str, at))}. {reason}")
    return notes


def _notes(result: Posterior | Sandwich, post: Posterior, labels: list[str]) -> list[str]:
    if status := int(result.status):
        return [f"{Status(status).name}: {_reason(post, status, labels)}"]

    def show(value: Any, digits: int = 4) -> str:
        return number(float(value), digits)

    notes = [f"s = {show(post.s)} on {show(post.df)} df"]
    if isinstance(result, Sandwich):
        notes = [f"T on {show(result.df)} df"]
    if not isinstance(post.prior, Reference):
        notes.append(f"log evidence = {float(post.log_marginal):.2f}")
    elif n_predictors(post):
        statistics, about = fit_statistics(post), "" if post.intercept else " (about zero)"
        notes.append(f"R²{about} = {show(statistics.r2)}, adjusted {show(statistics.adj_r2)}")
    if n_predictors(post) and not math.isnan((test := overall_test(result)).statistic):
        df = f"{show(test.df1)} and {show(test.df2)} df"
        p = tail_area(math.exp(test.log_p_value))
        notes.append(f"F = {show(test.statistic)} on {df}, p {p if '<' in p else f'= {p}'}")
    coef, se = np.abs(np.asarray(result.coef)), np.asarray(result.se)
    if rounded := [labels[j] for j in np.flatnonzero(np.spacing(coef) > se / 2) if se[j]]:
        notes.append(f"In {coef.dtype}, rounding is not small beside the se of {listing(rounded)}")
    is_out: Any = [] if (columns := mask_of_columns(post)) is None else ~np.asarray(columns)
    if left_out := [labels[post.intercept + j] for j in np.flatnonzero(is_out)]:
        notes.append(f"Left out: {listing(left_out, most=20)}")
    return notes
