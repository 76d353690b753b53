"""What the distributions of one variable have in common."""

import contextlib
import functools
import operator
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxreg._inputs.arrays import as_parameters, known, require, same_rank
from jaxreg._jax.records import is_traced, replace, unchecked
from jaxreg._jax.transfers import SMALL, TINY, is_small, to_device
from jaxreg._special.host_tails import OutOfReach

_AT_INFINITY = {
    "_cdf": (0, 1),
    "_sf": (1, 0),
    "_log_cdf": (-np.inf, 0),
    "_log_sf": (0, -np.inf),
    "_log_prob": (-np.inf, -np.inf),
}


class Univariate:
    """An array of distributions. Parameters broadcast against each other and against arguments.

    A family supplies the methods with a leading underscore, and they see only valid values.
    """

    _ON_HOST: tuple[str, ...] = ()  # the methods that also work on NumPy arrays

    @classmethod
    def _of(cls, **parameters: Any) -> Self:
        """From arrays that need no check. Equal ranks keep them aligned when `vmap` adds axes."""
        arrays = same_rank(*parameters.values())
        return unchecked(cls, **dict(zip(parameters, arrays, strict=True)))

    def _initialise(self, rule: str, **parameters: Any) -> None:
        arrays = dict(zip(parameters, as_parameters(**parameters), strict=True))
        try:
            np.broadcast_shapes(*(a.shape for a in arrays.values()))
        except ValueError:
            shapes = ", ".join(f"{name} {a.shape}" for name, a in arrays.items())
            raise ValueError(f"The shapes must broadcast together. Got {shapes}.") from None
        vars(self).update(vars(self._of(**arrays)))
        valid = functools.reduce(operator.and_, jax.tree.map(known, self)._validity())
        require(valid, f"{type(self).__name__} needs {rule}.", **parameters)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(leaf.shape for leaf in jax.tree.leaves(self._alone())))

    @property
    def mean(self) -> Float[Array, "..."]:
        """Infinite, or NaN, where the degrees of freedom are too few for it."""
        return evaluate(self, "_mean")

    @property
    def variance(self) -> Float[Array, "..."]:
        """Infinite, or NaN, where the degrees of freedom are too few for it."""
        return evaluate(self, "_variance")

    def log_prob(self, x: ArrayLike) -> Float[Array, "..."]:
        """The log density.

        Args:
            x: points, which broadcast against the parameters.

        >>> print(f"{jaxreg.StudentT(10).log_prob(2.0):.4f}")
        -2.7945
        """
        return evaluate(self, "_log_prob", self._point(x))

    def cdf(self, x: ArrayLike) -> Float[Array, "..."]:
        """`P(X ≤ x)`.

        Args:
            x: points, which broadcast against the parameters.

        >>> print(f"{jaxreg.StudentT(10).cdf(2.0):.4f}")
        0.9633
        """
        return evaluate(self, "_cdf", self._point(x))

    def sf(self, x: ArrayLike) -> Float[Array, "..."]:
        """`P(X > x)`, accurate where `1 - cdf(x)` would round to 0.

        Args:
            x: points, which broadcast against the parameters.

        >>> print(f"{jaxreg.StudentT(10).sf(2.0):.4f}")
        0.0367
        """
        return evaluate(self, "_sf", self._point(x))

    def log_cdf(self, x: ArrayLike) -> Float[Array, "..."]:
        """`log P(X ≤ x)`, accurate where the probability itself would underflow.

        Args:
            x: points, which broadcast against the parameters.

        >>> print(f"{jaxreg.StudentT(10).log_cdf(2.0):.4f}")
        -0.0374
        """
        return evaluate(self, "_log_cdf", self._point(x))

    def log_sf(self, x: ArrayLike) -> Float[Array, "..."]:
        """`log P(X > x)`, accurate where the probability itself would underflow.

        Args:
            x: points, which broadcast against the parameters.

        >>> print(f"{jaxreg.StudentT(10).log_sf(2.0):.4f}")
        -3.3051
        """
        return evaluate(self, "_log_sf", self._point(x))

    def quantile(self, q: ArrayLike) -> Float[Array, "..."]:
        """The `x` with `P(X ≤ x) = q`.

        Args:
            q: probabilities, from 0 to 1.

        >>> print(f"{jaxreg.StudentT(10).quantile(0.975):.4f}")
        2.2281
        """
        (q,) = as_parameters(q=q)
        outside = (known(q) < 0) | (known(q) > 1)
        require(~outside, "q must be a probability, from 0 to 1, as in quantile(0.975).", q=q)
        return evaluate(self, "_quantile", jnp.where(outside, jnp.nan, q) if is_traced(q) else q)

    def interval(self, level: ArrayLike = 0.95) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
        """The `(lower, upper)` that leave `(1 - level) / 2` in each tail.

        Args:
            level: the mass inside, strictly between 0 and 1.

        >>> print(np.round(jaxreg.StudentT(10).interval(0.9), 3))
        [-1.812  1.812]
        """
        return evaluate(self, "_interval", as_tail(level))

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "..."]:
        """Independent draws, of shape `shape + self.shape`, differentiable in the parameters.

        Args:
            key: from `jax.random.key`.
            shape: how many draws: a number, or a tuple.

        >>> jaxreg.Gamma([1, 2, 3], 1).sample(jax.random.key(0), 1000).shape
        (1000, 3)
        """
        return _draw(self._alone(), key, as_shape(shape))

    def _alone(self) -> Univariate:
        """Without any leaves but its parameters."""
        return self

    def _point(self, x: Any) -> Array:
        return as_parameters(x=x)[0]

    if TYPE_CHECKING:

        def _validity(self) -> list[Array]: ...
        def _quantile(self, q: Array) -> Array: ...
        def _interval(self, tail: Array) -> tuple[Array, Array]: ...
        def _sample(self, key: Array, shape: tuple[int, ...]) -> Array: ...


def as_tail(level: ArrayLike) -> Any:
    """`(1 - level) / 2`, worked out before a Python number is rounded to float32."""
    if isinstance(level, float) and 0 < level < 1:
        return (1 - float(level)) / 2
    (value,) = as_parameters(level=level)
    inside = (known(value) > 0) & (known(value) < 1)
    require(inside, "level must lie strictly between 0 and 1, as in level=0.95.", level=level)
    return jnp.where(inside, (1 - value) / 2, jnp.nan)


def as_shape(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise TypeError(f"shape must be whole numbers, as in shape=(1000,). Got {shape!r}.")
    return tuple(map(int, sizes))


def common_type(*arrays: Array) -> np.dtype:
    strong = [a for a in arrays if not getattr(a, "weak_type", False)] or arrays
    return max((a.dtype for a in strong), key=lambda dtype: dtype.itemsize)


def _without_invalid(distribution: Univariate, *arguments: Array) -> tuple[Any, Any, Array]:
    """Stand-ins for invalid values, whose NaN would reach the gradient of anything shared."""
    leaves, structure = jax.tree.flatten((distribution, arguments))
    leaves = list(map(jnp.asarray, leaves))  # under `disable_jit` they come as they were given
    dtype = common_type(*leaves)
    leaves = same_rank(*(leaf.astype(dtype) for leaf in leaves))
    distribution, arguments = jax.tree.unflatten(structure, leaves)
    validity = distribution._validity() + [~jnp.isnan(argument) for argument in arguments]
    safe = [jnp.where(valid, leaf, 0.5) for valid, leaf in zip(validity, leaves, strict=True)]
    return *jax.tree.unflatten(structure, safe), functools.reduce(operator.and_, validity)


def evaluate(distribution: Univariate, method: str, *arguments: Any) -> Any:
    """The method with that name, and NaN where a parameter or an argument is not valid."""
    distribution = distribution._alone()
    if method in distribution._ON_HOST:
        with contextlib.suppress(OutOfReach):
            return _evaluate_on_host(distribution, method, arguments)
    return _evaluate(distribution, method, *arguments)


@np.errstate(all="ignore")
def _evaluate_on_host(distribution: Univariate, method: str, arguments: tuple) -> Any:
    given = {name: a for name, a in vars(distribution).items() if a is not None}
    arrays = [a for a in (*given.values(), *arguments) if type(a) is not float]
    if not is_small(*arrays):
        raise OutOfReach
    dtype = jax.dtypes.canonicalize_dtype(common_type(*arrays))
    given = {name: np.asarray(a, float) for name, a in given.items()}
    points = [np.asarray(a, float) for a in arguments]
    whole, law = np.broadcast(*given.values(), *points), replace(distribution, **given)
    if whole.size > SMALL:
        raise OutOfReach
    try:
        result = getattr(law, method)(*points)
    except OutOfReach:
        if whole.size > TINY:
            raise
        result = _evaluate_padded(law, method, points, whole.shape, dtype)
    valid = functools.reduce(operator.and_, law._validity())
    result = jax.tree.map(lambda a: np.where(valid, a, np.nan).astype(dtype), result)
    return to_device(result, shapes_recur=whole.size <= TINY)


def _evaluate_padded(
    law: Univariate, method: str, points: list, shape: tuple[int, ...], dtype: np.dtype
) -> Any:
    """By the compiled kernel, in one program for all small shapes."""
    law, points = jax.tree.map(
        lambda a: np.resize(np.broadcast_to(a, shape), TINY).astype(dtype), (law, points)
    )
    with jax.core.eval_context():
        result = _evaluate(law, method, *points)
    return jax.tree.map(lambda a: np.resize(np.asarray(a), shape), result)


@functools.partial(jax.jit, static_argnums=1)
def _evaluate(distribution: Univariate, method: str, *arguments: Array) -> Any:
    safe, arguments, valid = _without_invalid(distribution, *arguments)
    if method in _AT_INFINITY:  # where the arithmetic would spoil the parameters' gradients
        (x,), (below, above) = arguments, _AT_INFINITY[method]
        inside = getattr(safe, method)(jnp.where(jnp.isinf(x), 1, x))
        result = jnp.where(x == np.inf, above, jnp.where(x == -np.inf, below, inside))
    else:
        result = getattr(safe, method)(*arguments)
    return jax.tree.map(lambda leaf: jnp.where(valid, leaf, jnp.nan), result)


@functools.partial(jax.jit, static_argnums=2)
def _draw(distribution: Univariate, key: Array, shape: tuple[int, ...]) -> Array:
    shape += distribution.shape
    safe, _, valid = _without_invalid(distribution, jnp.full((1,) * len(shape), 1.0))
    return jnp.where(valid, safe._sample(key, shape), jnp.nan)
