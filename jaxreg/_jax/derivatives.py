"""Derivatives that are taken by another route than the values."""

import functools
from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero


def with_derivative_of[T](plain: Callable[..., T], quick: Callable[..., T]) -> Callable[..., T]:
    """`quick`, differentiated as `plain`.

    Neither may close over a traced value, and `vmap` must batch the same results of both.
    """
    wrapped = jax.custom_jvp(lambda *arguments: quick(*arguments))
    wrapped.defjvp(functools.partial(_sparse_jvp, plain), symbolic_zeros=True)
    return wrapped


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def by_envelope(value: Array, near: Callable[..., Array], held: Any, moving: tuple) -> Array:
    """`value`, whose derivative is that of `near(held, *moving)` with `held` standing still.

    Unlike under `stop_gradient`, `held` still moves in the higher derivatives.
    """
    return value


@functools.partial(by_envelope.defjvp, symbolic_zeros=True)
def _envelope_rule(
    near: Callable[..., Array], primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    value, held, moving = primals
    step = _sparse_jvp(functools.partial(near, held), moving, tangents[2])[1]
    return by_envelope(value, near, held, moving), step


def _sparse_jvp[T](function: Callable[..., T], primals: tuple, tangents: tuple) -> tuple[T, T]:
    """`jax.jvp`, which spends nothing on the tangents that are symbolic zeros."""
    leaves, structure = jax.tree.flatten(primals)
    moves = [type(step) is not SymbolicZero for step in jax.tree.leaves(tangents)]
    moving, steps = (list(compress(parts, moves)) for parts in (leaves, jax.tree.leaves(tangents)))

    def of_moving(own: list[Array]) -> T:
        rest, pairs = iter(own), zip(moves, leaves, strict=True)
        return function(*jax.tree.unflatten(structure, [next(rest) if m else a for m, a in pairs]))

    return jax.jvp(of_moving, (moving,), (steps,))
