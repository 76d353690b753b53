"""Working through a batch: every chunk by the cheap methods, then the designs that they left.

Here each leaf starts with the axes (designs, responses), and one of length 1 is shared. A design
that is redone takes all its responses along, so that one copy of its sums suits them all.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._arithmetic.reductions import some
from jaxreg._jax.chunks import Chunk, map_chunks
from jaxreg._jax.records import replace, roles
from jaxreg._least_squares.accuracy import BLOCK_ROWS
from jaxreg._least_squares.estimates import completed, concluded
from jaxreg._least_squares.methods import State, in_double_words, in_working_precision
from jaxreg._least_squares.problem import Method, Problem, Solution
from jaxreg._least_squares.rows import Window, lone_axes, take
from jaxreg._least_squares.tuning import CPU, GPU, Tuning


def solve_batch(batch: Problem, on_cpu: bool) -> Solution:
    tuning, rows, (designs, responses) = CPU if on_cpu else GPU, batch.rows, batch_shape(batch)
    window, p = Window.on(rows, designs) if rows else None, batch.p
    rest = replace(batch, rows=rows and replace(rows, X=None, y=None, weights=None))

    def by(
        method: Callable[..., State],
        rest: Problem,
        window: Window | None,
        designs: int,
        over: Any = None,
    ) -> Solution:
        return _in_chunks(method, rest, window, (designs, responses), p, tuning, over)

    has_no_spare_row = window and batch.columns is None and window.shape[1] <= p + batch.intercept
    if has_no_spare_row or batch.only == Method.DOUBLE_WORDS:
        solved = by(in_double_words, rest, window, designs)
    else:
        solved = by(in_working_precision, rest, window, designs)
        if not batch.only:
            held = (p + 1 + responses) * (4 * (window.shape[1] if window else 0) + 16 * (p + 1))
            solved = _redo(
                lambda *part: by(in_double_words, *part),
                solved,
                rest,
                window,
                tuning.hard_chunk // held,
            )
    shape = designs, responses
    return _to_front(completed(_to_back(rest, shape), _to_back(solved, shape)), shape)


def batch_shape(batch: Problem) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(leaf.shape[:2] for leaf in jax.tree.leaves(batch)))


def _redo(
    work: Callable[..., Solution], solved: Solution, rest: Problem, window: Window | None, size: int
) -> Solution:
    """Replace each design that is not settled, `size` at a time. The others cost nothing."""
    needed, designs = ~solved.is_settled.all(1), len(solved.is_settled)
    if designs == 1:
        return lax.cond(needed[0], lambda old: work(rest, window, 1, old), lambda old: old, solved)
    if designs <= size:

        def at_once() -> Solution:
            done = work(rest, window, designs)
            return jax.tree.map(
                lambda a, b: jnp.where(lax.expand_dims(needed, range(1, a.ndim)), a, b),
                done,
                solved,
            )

        return lax.cond(some(needed), at_once, lambda: solved)
    size = max(1, size)
    order = lax.cond(
        some(needed),
        lambda: lax.sort(jnp.where(needed, lax.iota(jnp.int32, designs), designs), is_stable=False),
        lambda: jnp.full(designs, designs, jnp.int32),
    )

    def next_few(both: tuple[Array, Solution]) -> tuple[Array, Solution]:
        start, solved = both
        index = lax.dynamic_slice_in_dim(order, start, size)
        picked = jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else take(leaf, index), rest)
        done = work(picked, window and window.pick(index), size)
        return start + size, jax.tree.map(
            lambda a, b: a.at[index].set(b, mode="drop"), solved, done
        )

    def any_left(both: tuple[Array, Solution]) -> Array:
        return (both[0] < designs) & (take(order, both[0]) < designs)

    return lax.while_loop(any_left, next_few, (jnp.int32(0), solved))[1]


def _in_chunks(
    method: Callable[..., State],
    rest: Problem,
    window: Window | None,
    shape: tuple[int, int],
    p: int,
    tuning: Tuning,
    over: Solution | None,
) -> Solution:
    designs, responses = shape
    n = min(window.shape[1], BLOCK_ROWS) if window else 0
    width = min(responses, max(tuning.chunk // (n + 8 * p + 32), 4 * p))
    held = 2 * (p + 1) ** 2 + width * (4 * p + 12)
    # Only the last axis is vectorised, so many responses take one design at a time.
    height = 4 * tuning.chunk // held if width < tuning.large_batch else 1

    def of_designs(these: Chunk) -> Solution:
        def of_responses(those: Chunk) -> Solution:
            shape = these.size, those.size
            problem = _to_back(jax.tree.map(lambda leaf: those.of(these.of(leaf), 1), rest), shape)
            part = window and window.within(designs=these, responses=those)
            return _to_front(concluded(problem, part, method(problem, part, tuning)), shape)

        return map_chunks(of_responses, responses, width, axis=1, over=over)

    return map_chunks(of_designs, designs, height)


def _to_back(tree: Any, shape: tuple[int, int]) -> Any:
    """With the batch's axes as `sums.py` has them."""

    def moved(leaf: Array, is_shared: bool) -> Array:
        leaf = jnp.broadcast_to(leaf, (shape[0], 1 if is_shared else shape[1], *leaf.shape[2:]))
        return jnp.moveaxis(leaf, (0, 1), (-1, -2)).squeeze(lone_axes(*shape))

    return jax.tree.map(moved, tree, roles(tree))


def _to_front(tree: Any, shape: tuple[int, int]) -> Any:
    return jax.tree.map(
        lambda leaf: jnp.moveaxis(jnp.expand_dims(leaf, lone_axes(*shape)), (-1, -2), (0, 1)), tree
    )
