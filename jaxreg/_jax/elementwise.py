"""Derivatives and batching for elementwise functions that loop inside."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxreg._jax.devices import Spread

type Elementwise = Callable[..., Array]


def with_partials(function: Elementwise, partial: Callable[[int], Elementwise]) -> Elementwise:
    """`function`, whose derivative in argument `i` is the function `partial(i)`."""
    wrapped = jax.custom_jvp(lambda *arguments: function(*arguments))

    def rule(arguments: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        value = wrapped(*arguments)
        moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero]
        steps = [partial(i)(*arguments) * tangents[i] for i in moving]
        return value, sum(steps, jnp.zeros_like(value))

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def derivative(function: Elementwise, i: int) -> Elementwise:
    """In argument `i`, by forward mode."""

    def slope(*arguments: Array) -> Array:
        before, at, after = arguments[:i], arguments[i], arguments[i + 1 :]
        return jax.jvp(lambda x: function(*before, x, *after), (at,), (jnp.ones_like(at),))[1]

    return slope


def forward_only(function: Elementwise) -> Elementwise:
    """Let reverse mode, to any order, through loops that only forward mode can follow."""
    return with_partials(function, lambda i: forward_only(derivative(function, i)))


def inverse(solver: Elementwise, log_tail: Elementwise) -> Elementwise:
    """`solver(p, *parameters)`, differentiated as the root of `log_tail(x, ...) = log p`."""

    def partial(i: int) -> Elementwise:
        def slope(p: Array, *parameters: Array) -> Array:
            x = solved(p, *parameters)
            push = -derivative(log_tail, i)(x, *parameters) if i else 1 / p
            return push / derivative(log_tail, 0)(x, *parameters)

        return slope

    solved = with_partials(once_if_shared(solver), partial)
    return solved


def once_if_shared(function: Elementwise) -> Elementwise:
    """Evaluate `function` once where all elements, across `vmap` too, have the same arguments."""

    def evaluate(*arguments: Array) -> Array:
        if math.prod(jnp.broadcast_shapes(*(a.shape for a in arguments))) <= 256:
            return function(*arguments)
        firsts = [jnp.nanmax(a) for a in arguments]
        differs = [(a < first).any() for a, first in zip(arguments, firsts, strict=True)]
        missing = functools.reduce(jnp.logical_or, map(jnp.isnan, arguments))
        return lax.cond(
            jnp.stack(differs).any(),
            lambda: function(*arguments),
            lambda: jnp.where(missing, jnp.nan, function(*firsts)),
        )

    return _on_whole_batch(evaluate)


def in_one_loop(function: Elementwise) -> Elementwise:
    """Run over the elements in a line. A short last axis, such as `k`, would not vectorise."""

    def evaluate(*arguments: Array) -> Array:
        shape = jnp.broadcast_shapes(*(a.shape for a in arguments))
        if len(shape) < 2 or Spread(arguments).explicit:
            return function(*arguments)
        lines = [(a if a.size == 1 else jnp.broadcast_to(a, shape)).ravel() for a in arguments]
        return lax.optimization_barrier(function(*lax.optimization_barrier(lines))).reshape(shape)

    return _on_whole_batch(evaluate)


@jax.custom_batching.custom_vmap
def anywhere(flags: Array) -> Array:
    """Whether any is true, in any member under `vmap`, so that a `cond` on it stays one."""
    return flags.any()


anywhere.def_vmap(lambda size, mapped, flags: (anywhere(flags), False))


def _on_whole_batch(function: Elementwise) -> Elementwise:
    """Let `function` see the axes that `vmap` adds. Its arguments must have equal ranks."""
    evaluate = jax.custom_batching.custom_vmap(function)

    @evaluate.def_vmap
    def one_more_axis(size: int, mapped: list[bool], *arguments: Array) -> tuple[Array, bool]:
        pairs = zip(arguments, mapped, strict=True)
        return evaluate(*(a if is_mapped else a[None] for a, is_mapped in pairs)), True

    return evaluate
