"""Whether draws could have come from the closed-form posterior."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import MCMC
from scipy import special, stats
from scipy.linalg import solve_triangular

from jaxreg._arithmetic.low_rank import LowRank
from jaxreg._inputs.digits import on_host
from jaxreg._inputs.formula_fits import takes_formula_fits
from jaxreg._model.diagnosis import raise_unless_ok
from jaxreg._model.posterior import (
    Posterior,
    as_single,
    factor_of,
    mask_of_columns,
    n_coefficients,
    names_of,
)
from jaxreg._report.table import Table, Tabular, listing, long_form
from jaxreg.mcmc._draws import as_chains

FALSE_ALARM_RATE = 0.01
LARGEST_R_HAT = 1.01
LEAST_ESS = 400

# Each statistic is tested by the share of draws between two analytic quantiles, which needs no
# moment to exist.
LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
STATISTICS = {"median": (0, 0.5), "IQR": (0.25, 0.75), "5%": (0, 0.05), "95%": (0, 0.95)}
JOINT = ["beta jointly", "beta given phi"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(Tabular):
    """Analytic against sampled, with a row for each quantity and a column for each statistic.

    `compare` and `cross_check` return one. The statistics are the median, the interquartile range,
    and the 5% and 95% points. It prints as its `table()`.

    >>> post = jaxreg.fit([1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0])
    >>> report = jaxreg.mcmc.compare(post, jaxreg.sample(jax.random.key(0), post, (4, 1000)))
    >>> print(report.quantities, report.z.shape)
    ['Intercept', 'x1', 'phi', 'beta jointly', 'beta given phi'] (5, 4)
    """

    posterior: Posterior
    draws: dict[str, np.ndarray]
    """`{"beta": (chains, draws, k), "phi": (chains, draws)}`."""
    quantities: list[str]
    """The coefficients, `phi`, and two quadratic forms that test the joint shape."""
    analytic: np.ndarray
    sampled: np.ndarray
    z: np.ndarray
    """Sampled less analytic, in Monte Carlo standard errors."""
    ess: np.ndarray
    """The effective number of draws behind each statistic."""
    r_hat: np.ndarray
    """For each quantity, the split R-hat of its ranks."""
    divergences: int = 0

    @property
    def names(self) -> list[str]:
        """Of the coefficients."""
        return self.quantities[: -1 - len(JOINT)]

    @property
    def threshold(self) -> float:
        """The `|z|` beyond which a comparison fails, by Bonferroni's bound over all of them."""
        return float(-special.ndtri(FALSE_ALARM_RATE / (2 * self.z.size)))

    @property
    def verdict(self) -> Literal["agree", "disagree", "inconclusive"]:
        """Whether every `|z|` is within `threshold`, if the chains mixed and are long enough."""
        if not ((self.r_hat <= LARGEST_R_HAT).all() and (self.ess >= LEAST_ESS).all()):
            return "inconclusive"
        return "agree" if (np.abs(self.z) <= self.threshold).all() else "disagree"

    def table(self) -> Table:
        """A row for each quantity and statistic, with the verdict above and advice below.

        >>> post = jaxreg.fit([1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0])
        >>> report = jaxreg.mcmc.compare(post, jaxreg.sample(jax.random.key(0), post, (4, 1000)))
        >>> report.table().title
        'Closed form against 4,000 draws: agree'
        """
        columns = long_form(
            (len(self.quantities),),
            "statistic",
            list(STATISTICS),
            analytic=self.analytic,
            sampled=self.sampled,
            z=self.z,
            ess=self.ess.round(),
            r_hat=self.r_hat[:, None],
        )
        quantity = np.array(self.quantities, object)[columns.pop("member")]
        title = f"Closed form against {self.draws['phi'].size:,} draws: {self.verdict}"
        return Table(title, {"quantity": quantity} | columns, self._advice(), {"z": -1})

    def _advice(self) -> list[str]:
        def named(flags: np.ndarray) -> str:
            return listing([self.quantities[i] for i in np.flatnonzero(flags)])

        notes = [f"{self.divergences} transitions diverged."] if self.divergences else []
        if self.verdict == "inconclusive":
            unmixed, short = ~(self.r_hat <= LARGEST_R_HAT), ~(self.ess >= LEAST_ESS).all(1)
            if unmixed.any():
                notes.append(f"R-hat is not below {LARGEST_R_HAT} for {named(unmixed)}.")
            if short.any():
                notes.append(f"There are under {LEAST_ESS} effective draws of {named(short)}.")
            return [*notes, "Run longer chains, or sample in a better basis, as cross_check does."]
        rule = (
            f"Right draws go beyond |z| = {self.threshold:.1f}, in any of the {self.z.size} "
            f"comparisons, at most {FALSE_ALARM_RATE:.0%} of the time."
        )
        if self.verdict == "agree":
            return [*notes, f"The largest |z| is {np.abs(self.z).max():.1f}.", rule]
        off = named((np.abs(self.z) > self.threshold).any(1))
        return [
            *notes,
            f"The draws disagree on {off}.",
            "Check the sampler's prior, likelihood and data.",
            rule,
        ]


@takes_formula_fits
def compare(post: Posterior, draws: Any, *, names: Sequence[str] | None = None) -> Report:
    """Test draws from any sampler against the closed form.

    Args:
        post: one fit, of all its columns.
        draws: `{"beta": (chains, draws, k), "phi": (chains, draws)}`, a NumPyro `MCMC` with those
            sites, or the result of `jaxreg.sample`.
        names: of the predictors. By default they are the fit's own, or x1, x2 and so on.

    >>> post = jaxreg.fit([1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0])
    >>> jaxreg.mcmc.compare(post, jaxreg.sample(jax.random.key(0), post, (4, 1000))).verdict
    'agree'
    """
    raise_unless_ok(as_single(post, "compare"))
    if (columns := mask_of_columns(post)) is not None and not np.asarray(columns).all():
        raise ValueError("compare needs a fit of all its columns. Fit X[:, post.columns] instead.")
    labels = names_of(post, names)
    chains = as_chains(draws, n_coefficients(post))
    values, quantiles, slack = _quantities(post, chains["beta"], chains["phi"])
    sampled = np.quantile(values, LEVELS, axis=(0, 1)).T
    r_hat, ess = _mixing(values)
    z = _discrepancy(values, quantiles, slack)
    # What the prior fixes has no shares to compare and no mixing to judge. It must be its value.
    is_fixed = np.r_[np.asarray(post.se) == 0, float(post.df) == np.inf, [False] * len(JOINT)]
    is_off = (np.abs(values - quantiles[:, 2]) > 16 * slack).any((0, 1))
    z[is_fixed] = np.where(is_off, np.inf, 0)[is_fixed, None]
    r_hat[is_fixed], ess[is_fixed] = 1, chains["phi"].size
    extra = draws.get_extra_fields() if isinstance(draws, MCMC) else {}
    return Report(
        posterior=post,
        draws=chains,
        quantities=[*labels, "phi", *JOINT],
        analytic=_statistics(quantiles),
        sampled=_statistics(sampled),
        z=z * np.sqrt(ess),
        ess=ess,
        r_hat=r_hat,
        divergences=int(np.sum(extra.get("diverging", 0))),
    )


def _quantities(post: Posterior, beta: np.ndarray, phi: np.ndarray) -> tuple[np.ndarray, ...]:
    """Their draws, their analytic quantiles, and the rounding of those in the posterior's type."""
    coef, se, s, factor = jax.tree.map(
        lambda leaf: np.asarray(leaf, float), (post.coef, post.se, post.s, factor_of(post))
    )
    df, k, is_free = float(post.df), np.count_nonzero(se), se[post.intercept :] > 0
    t, chi = stats.t.ppf(LEVELS, df), stats.chi2.ppf(LEVELS, k) / k
    gamma, f = np.ones_like(chi), chi
    if df < np.inf:
        gamma, f = stats.chi2.ppf(LEVELS, df) / df, stats.f.ppf(LEVELS, k, df)
    inverse = factor.inverse.dense() if isinstance(factor.inverse, LowRank) else factor.inverse
    slopes = beta[..., post.intercept :].reshape(phi.size, -1)
    root, gaps = np.linalg.qr(inverse[:, is_free], mode="r"), slopes - coef[post.intercept :]
    square = (solve_triangular(root, gaps[:, is_free].T, trans=1) ** 2).sum(0)
    if factor.level_variance > 0:
        level = beta[..., 0].ravel() + slopes @ on_host(factor.centre)
        square += (level - on_host(factor.level)) ** 2 / factor.level_variance
    form = square.reshape(phi.shape) / k
    values = np.dstack([beta, phi, form / s**2, form * phi])
    quantiles = np.vstack([coef[:, None] + se[:, None] * t, gamma / s**2, f, chi])
    return values, quantiles, np.finfo(post.s.dtype).eps * np.abs(quantiles[:, 2])


def _statistics(quantiles: np.ndarray) -> np.ndarray:
    at = dict(zip(LEVELS.tolist(), quantiles.T, strict=True)) | {0: 0}
    return np.column_stack([at[upper] - at[lower] for lower, upper in STATISTICS.values()])


def _discrepancy(values: np.ndarray, quantiles: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """On the arcsine scale, where the share among `n` independent draws has variance `1 / n`."""
    wanted = np.array([upper - lower for lower, upper in STATISTICS.values()])

    def when_moved(shift: np.ndarray) -> np.ndarray:
        below = (values[..., None] <= quantiles + shift[:, None]).mean((0, 1))
        return 2 * (np.arcsin(np.sqrt(wanted)) - np.arcsin(np.sqrt(_statistics(below))))

    return np.median(
        [when_moved(-slack), when_moved(slack), np.zeros((len(slack), len(wanted)))], axis=0
    )


def _mixing(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat and effective sizes, from the draws' own ranks so that wrong draws get them too."""
    chains, length, count = values.shape
    if length < 8:
        return np.full(count, np.nan), np.full((count, len(STATISTICS)), np.nan)
    ranks = stats.rankdata(values.reshape(-1, count), axis=0).reshape(values.shape)
    u = ranks / (chains * length + 1)
    inside = np.stack([(u > lower) & (u <= upper) for lower, upper in STATISTICS.values()], -1)
    with np.errstate(all="ignore"):  # a stuck chain gives NaN, which is inconclusive
        r_hat = np.maximum(*(split_gelman_rubin(score) for score in (u, np.abs(u - 0.5))))
        ess = effective_sample_size(inside.astype(float))
    # Antithetic chains can beat independent draws, but the estimate of by how much is noisy.
    return r_hat, np.where((ess <= 0) | (ess > chains * length), chains * length, ess)
