"""The evidence under a ridge, updating row by row, and a collapsed mixed model."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import cho_solve, solve_triangular
from models import seconds_for_1000_effective_draws
from timing import against, against_heading, problems, seconds

import jaxreg


def ours(precision, X, y):
    return jaxreg.fit(X, y, prior=jaxreg.Ridge(precision)).log_marginal


def by_columns(precision, X, y):
    X, y = X - X.mean(0), y - y.mean()
    L = jnp.linalg.cholesky(X.T @ X + jnp.diag(precision))
    z = solve_triangular(L, X.T @ y, lower=True)
    volume = jnp.log(precision).sum() / 2 - jnp.log(jnp.diag(L)).sum()
    return volume - (len(y) - 1) / 2 * jnp.log(y @ y - z @ z)


def by_rows(precision, X, y):
    X, y = X - X.mean(0), y - y.mean()
    L = jnp.linalg.cholesky(X / precision @ X.T + jnp.eye(len(y)))
    z = solve_triangular(L, y, lower=True)
    return -jnp.log(jnp.diag(L)).sum() - (len(y) - 1) / 2 * jnp.log(z @ z)


def evidence(n, p, dummies=False):
    X, y = problems(n, p)
    X = np.eye(p)[np.arange(n) % p] if dummies else X
    data = jax.device_put((np.linspace(1, 3, p), X, y))
    own, theirs = (jax.jit(jax.value_and_grad(f)) for f in (ours, by_columns if n > p else by_rows))
    np.testing.assert_allclose(own(*data)[1], theirs(*data)[1], atol=1e-9)
    work = f"value and gradient in the precisions, {n:,} × {p:,}{', dummies' if dummies else ''}"
    peer = "Cholesky" if n > p else "Cholesky of `n × n`"
    against(work, seconds(own, *data), peer, seconds(theirs, *data))


def row_by_row(n=5000, p=8):
    prior = jaxreg.Conjugate(precision=1.0, df=2, s=1)

    def own(moments, row):
        moments = jaxreg.merge(moments, jaxreg.moments(*row))
        post = jaxreg.posterior(moments, prior)
        return moments, (post.coef, post.se)

    def theirs(state, row):
        (xx, xy, yy, df), x, y = state, jnp.append(1, row[0][0]), row[1][0]
        xx, xy, yy, df = state = xx + jnp.outer(x, x), xy + x * y, yy + y * y, df + 1
        V = cho_solve((jnp.linalg.cholesky(xx), True), jnp.eye(p + 1))
        return state, (V @ xy, jnp.sqrt(jnp.diag(V) * (yy - xy @ V @ xy) / df))

    X, y = problems(n, p)
    rows = jax.device_put((X[:, None], y[:, None]))
    starts = jaxreg.Moments.empty(p), (jnp.eye(p + 1), jnp.zeros(p + 1), 2.0, 2.0)
    runs = [
        jax.jit(lambda rows, step=step, start=start: jax.lax.scan(step, start, rows)[1])
        for step, start in zip((own, theirs), starts, strict=True)
    ]
    np.testing.assert_allclose(*(run(rows) for run in runs), atol=1e-8)
    own, theirs = (seconds(run, rows) for run in runs)
    against(f"{n:,} updates in `scan`, each with its posterior, p = {p}", own, "Cholesky", theirs)


def random_intercepts(n=150_000, groups=40):
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=n), rng.integers(groups, size=n)
    y = 1 + 0.5 * x + 0.7 * rng.normal(size=groups)[group] + rng.normal(size=n)
    X, is_group = np.c_[x, np.eye(groups)[group]], np.arange(groups + 1) > 0

    def collapsed():
        ratio = numpyro.sample("ratio", dist.LogNormal(0, 1))
        jaxreg.mcmc.collapsed("y", X, y, prior=jaxreg.Ridge(is_group / ratio**2))

    def full():
        """Centred, which suits groups this large."""
        ratio = numpyro.sample("ratio", dist.LogNormal(0, 1))
        flat = dist.ImproperUniform(dist.constraints.real, (), (3,))
        level, slope, log_sigma = numpyro.sample("flat", flat)
        sigma = jnp.exp(log_sigma)
        means = numpyro.sample("means", dist.Normal(level, ratio * sigma).expand([groups]))
        numpyro.sample("y", dist.Normal(means[group] + slope * x, sigma), obs=y)

    own, theirs = (
        seconds_for_1000_effective_draws(model, "ratio", draws=draws)
        for model, draws in ((collapsed, 3000), (full, 600))
    )
    work = f"1,000 effective draws of the variance ratio, {groups} random intercepts in {n:,} rows"
    against(work, own, "full NUTS", theirs)


def main():
    against_heading()
    evidence(500, 20)
    evidence(2000, 300)
    evidence(2000, 300, dummies=True)
    evidence(100, 1000)
    row_by_row()
    random_intercepts()
