"""Each numerical function, from the data to its answer, through each way of calling it.

A peer is the textbook formula on the normal equations, written once for NumPy and for JAX.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from timing import heading, problems, row, seconds

import jaxreg

KEY, UNIFORM = jax.random.key(0), jaxreg.Bernoulli(0.5)
ONE, MANY, WINDOW = (23_000, 13), (3_000, 90, 5), 60


def solved(xp, X, y, penalty=0.0):
    A = xp.concatenate([xp.ones_like(X[:, :1]), X], axis=1)
    gram, df = A.T @ A + penalty, len(y) - A.shape[1]
    V = xp.linalg.inv(gram)
    coef = V @ (A.T @ y)
    e = y - A @ coef
    return SimpleNamespace(A=A, gram=gram, V=V, coef=coef, e=e, df=df, s2=e @ e / df)


def f_tail(xp, f, df1, df2):
    special = scipy.special if xp is np else jax.scipy.special
    return special.betainc(df2 / 2, df1 / 2, df2 / (df2 + df1 * f))


def leverage(m):
    return ((m.A @ m.V) * m.A).sum(1)


def p_values(xp, m):
    return f_tail(xp, m.coef**2 / (m.s2 * xp.diag(m.V)), 1, m.df)


def prediction(xp, m):
    return m.A @ m.coef + scipy.special.stdtrit(m.df, 0.975) * xp.sqrt(m.s2 * (1 + leverage(m)))


def joint_density(xp, m):
    """Of all the rows but the first, by Woodbury's identity."""
    A, e = m.A[1:], m.e[1:]
    n, pulled, both = len(e), A.T @ e, m.gram + A.T @ A
    square = (e @ e - pulled @ xp.linalg.solve(both, pulled)) / m.s2
    volume = xp.linalg.slogdet(both @ m.V)[1] + n * xp.log(m.s2)
    constant = scipy.special.gammaln((m.df + n) / 2) - scipy.special.gammaln(m.df / 2)
    constant -= n / 2 * np.log(np.pi * m.df)
    return constant - volume / 2 - (m.df + n) / 2 * xp.log1p(square / m.df)


def f_test(xp, m):
    return f_tail(xp, m.coef[1:3] @ xp.linalg.solve(m.V[1:3, 1:3], m.coef[1:3]) / 2 / m.s2, 2, m.df)


def anova(xp, m):
    return f_tail(xp, (m.coef @ xp.linalg.cholesky(m.gram))[1:] ** 2 / m.s2, 1, m.df)


def dfbetas(xp, m):
    slack = 1 - leverage(m)
    s = xp.sqrt((m.s2 * m.df - m.e**2 / slack) / (m.df - 1))
    return m.A @ (m.V / xp.sqrt(xp.diag(m.V))) * (m.e / slack / s)[:, None]


def left_out(xp, m):
    slack = 1 - leverage(m)
    return xp.sqrt((m.s2 * m.df - m.e**2 / slack) / (m.df - 1) / slack)


def hc3(xp, m):
    scores = m.A * (m.e / (1 - leverage(m)))[:, None]
    return xp.sqrt(xp.diag(m.V @ (scores.T @ scores) @ m.V))


def added(xp, m):
    Z = m.A[:, 1:] ** 2
    inside = m.A.T @ Z
    return m.e @ Z / ((Z * Z).sum(0) - (inside * (m.V @ inside)).sum(0))


def draws(xp, m, count=200):
    if xp is np:
        rng = np.random.default_rng(0)
        z, chi = rng.standard_normal((count, len(m.V))), rng.chisquare(m.df, (count, 1))
    else:
        z = jax.random.normal(KEY, (count, len(m.V)))
        chi = jax.random.chisquare(KEY, m.df, (count, 1))
    return m.coef + z @ xp.linalg.cholesky(m.s2 * m.V).T * xp.sqrt(m.df / chi)


def in_halves(X, y):
    half = len(y) // 2
    both = jaxreg.merge(jaxreg.moments(X[:half], y[:half]), jaxreg.moments(X[half:], y[half:]))
    return jaxreg.posterior(jaxreg.discount(both, 1.0)).se


def from_products(xp, C):
    """The slopes' t statistics, from each member's products of `[1 X y]`."""
    V = xp.linalg.inv(C[:, :-1, :-1])
    coef = (V @ C[:, :-1, -1:])[..., 0]
    variance = (C[:, -1, -1] - (coef * C[:, :-1, -1]).sum(1)) / (C[:, 0, 0] - V.shape[1])
    return coef / xp.sqrt(variance[:, None] * xp.diagonal(V, axis1=1, axis2=2))


def columns(xp, X, y):
    return xp.concatenate([xp.ones_like(X[:, :1]), X, y[:, None]], axis=1)


def labels(n):
    return np.random.default_rng(0).permutation(n) % (n // 45)


def groups(xp, X, y):
    Z, label, size = columns(xp, X, y), labels(len(y)), len(y) // 45
    if xp is jnp:
        return from_products(xp, jax.ops.segment_sum(Z[:, :, None] * Z[:, None], label, size))
    C, Z = np.empty((size, Z.shape[1], Z.shape[1])), Z.T.copy()
    for i, j in zip(*np.triu_indices(len(Z)), strict=True):
        C[:, i, j] = C[:, j, i] = np.bincount(label, Z[i] * Z[j])
    return from_products(xp, C)


def windows(xp, X, y):
    Z = columns(xp, X, y)
    running = xp.cumsum(Z[:, :, None] * Z[:, None], axis=0)
    return from_products(xp, running[WINDOW:] - running[:-WINDOW])


def as_genes(X, y):
    """A design of 9 × 2, and the rest of the data as its responses."""
    Y = (X[: len(X) // 9 * 9] ** 2 + y[: len(X) // 9 * 9, None]).T.reshape(-1, 9).T
    return X[:9, :2], Y


def moderated(xp, X, y):
    """Smyth's estimate, for members whose variances differ."""
    special = scipy.special if xp is np else jax.scipy.special
    X, Y = as_genes(X, y)
    A = xp.concatenate([xp.ones_like(X[:, :1]), X], axis=1)
    V, df = xp.linalg.inv(A.T @ A), len(A) - A.shape[1]
    coef = V @ (A.T @ Y)
    s2 = ((Y - A @ coef) ** 2).sum(0) / df
    logs = xp.log(s2) - special.digamma(df / 2) + np.log(df / 2)
    excess = xp.maximum(logs.var(ddof=1) - special.polygamma(1, df / 2), 1e-9)
    half = 0.5 + 1 / excess
    for _ in range(5):
        found = special.polygamma(1, half)
        half += found * (1 - found / excess) / special.polygamma(2, half)
    common = xp.exp(logs.mean() + special.digamma(half)) / half
    return (coef / xp.sqrt(xp.diag(V)[:, None] * (2 * half * common + df * s2) / (2 * half + df))).T


def inclusion(xp, X, y):
    """Every subset under the g-prior with g = n, as one batch of masked solves."""
    (n, p), Z = X.shape, xp.concatenate([X, y[:, None]], axis=1)
    Z = Z - Z.mean(0)
    C, models = Z.T @ Z, np.arange(2**p)[:, None] >> np.arange(p) & 1
    cross, pairs = C[-1, :-1] * models, models[:, None] * models[:, :, None]
    slopes = xp.linalg.solve(xp.where(pairs, C[:-1, :-1], np.eye(p)), cross[..., None])[..., 0]
    left = 1 - (slopes * cross).sum(1) / C[-1, -1]
    logs = (n - 1 - models.sum(1)) / 2 * np.log1p(n) - (n - 1) / 2 * xp.log1p(n * left)
    odds = xp.exp(logs - logs.max())
    return odds @ models / odds.sum()


def of_fit(answer, **options):
    return lambda X, y: answer(jaxreg.fit(X, y, **options), X, y)


def by_hand(answer):
    return lambda xp, X, y: answer(xp, solved(xp, X, y))


def shrunk(xp, X, y, g=50):
    return solved(xp, X, y).coef[1:] * g / (1 + g)


def ridge(xp, X, y):
    return solved(xp, X, y, np.diag([0.0] + [2.0] * X.shape[1])).coef


def r2(xp, X, y):
    m = solved(xp, X, y)
    return 1 - m.s2 * m.df / ((y - y.mean()) ** 2).sum()


def deviance(xp, m):
    return m.s2 * m.df + m.coef @ m.gram @ m.coef


def difference(X):
    return np.eye(X.shape[1] + 1)[1] - np.eye(X.shape[1] + 1)[2]


JOBS = {
    "`.p_values`": (of_fit(lambda post, *_: post.p_values), by_hand(p_values)),
    "`moments`, `merge`, `discount`, `posterior`": (
        in_halves,
        by_hand(lambda xp, m: xp.sqrt(m.s2 * xp.diag(m.V))),
    ),
    "`Ridge`": (of_fit(lambda post, *_: post.coef, prior=jaxreg.Ridge(2.0)), ridge),
    "`GPrior`": (of_fit(lambda post, *_: post.coef[1:], prior=jaxreg.GPrior(50)), shrunk),
    "`predict`": (
        of_fit(lambda post, X, _: jaxreg.predict(post, X).interval()[1]),
        by_hand(prediction),
    ),
    "`predict_joint`": (
        of_fit(lambda post, X, y: jaxreg.predict_joint(post, X[1:]).log_prob(y[1:])),
        by_hand(joint_density),
    ),
    "`contrast`": (
        of_fit(lambda post, X, _: jaxreg.contrast(post, difference(X)).marginals.scale),
        by_hand(lambda xp, m: xp.sqrt(m.s2 * (m.V[1, 1] + m.V[2, 2] - 2 * m.V[1, 2]))),
    ),
    "`f_test`": (
        of_fit(lambda post, *_: jaxreg.f_test(post, indices=[1, 2]).p_value),
        by_hand(f_test),
    ),
    "`anova`": (of_fit(lambda post, *_: jaxreg.anova(post).p_value), by_hand(anova)),
    "`fit_statistics`": (of_fit(lambda post, *_: jaxreg.fit_statistics(post).r2), r2),
    "`deviance`": (
        of_fit(lambda post, X, _: jaxreg.deviance(post, np.zeros(X.shape[1] + 1))),
        by_hand(deviance),
    ),
    "`influence`": (of_fit(lambda *given: jaxreg.influence(*given).dfbetas), by_hand(dfbetas)),
    "`leave_one_out`": (
        of_fit(lambda *given: jaxreg.leave_one_out(*given).scale),
        by_hand(left_out),
    ),
    "`sandwich`": (of_fit(lambda *given: jaxreg.sandwich(*given).se), by_hand(hc3)),
    "`added`": (of_fit(lambda post, X, y: jaxreg.added(post, X, y, X**2).coef), by_hand(added)),
    "`sample`": (of_fit(lambda post, *_: jaxreg.sample(KEY, post, 200).beta), by_hand(draws)),
    "`fit_groups`": (
        lambda X, y: jaxreg.fit_groups(X, y, labels(len(y)), size=len(y) // 45).t,
        groups,
    ),
    "`fit_rolling`": (lambda X, y: jaxreg.fit_rolling(X, y, WINDOW).t[WINDOW:], windows),
    "`moderate`": (lambda X, y: jaxreg.moderate(jaxreg.fit(*as_genes(X, y))).t, moderated),
    "`all_subsets`": (
        lambda X, y: jaxreg.all_subsets(X, y, g=len(y), model_prior=UNIFORM).inclusion,
        inclusion,
    ),
}


def speed_ups(ours, theirs):
    def in_jax(X, y):
        return theirs(jnp, X, y)

    def gradient(function):
        return jax.grad(lambda X, y: function(X, y).sum(), (0, 1))

    one, many = problems(*ONE, noise=10), jax.device_put(problems(*MANY))
    if theirs is not JOBS["`sample`"][1]:
        lost = 1e-9 if theirs is windows else 1e-12  # that peer subtracts long running sums
        np.testing.assert_allclose(ours(*one), theirs(np, *one), rtol=1e-6, atol=lost)
    yield seconds(theirs, np, *one) / seconds(ours, *one)
    one = jax.device_put(one)
    for transform, data in ((lambda f: f, one), (jax.vmap, many), (gradient, one)):
        peer, own = (seconds(jax.jit(transform(f)), *data) for f in (in_jax, ours))
        yield peer / own
    jax.clear_caches()  # each program maps memory, and Linux limits the mappings


def main():
    heading("Function", "Plain", "`jit`", "`vmap`", "`grad`")
    for name, pair in JOBS.items():
        row(name, *(f"{ratio:.1f}x" for ratio in speed_ups(*pair)))
