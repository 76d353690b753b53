"""Every subset regression, by doubling: each column in turn is skipped or eliminated.

The work for a model is constant, because most of the tree's nodes have few columns left. Sums of
coefficients over models are linear in the models, so they come back up the same tree.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg._arithmetic.double import Double
from jaxreg._jax.records import choose, record


@record
class Nodes:
    """Partial models, along the last axis: what remains of the undecided columns and of `y`."""

    scatter: Double
    noise: Float[Array, "columns models"]  # squared; a remainder below it counts as nothing
    regular: Bool[Array, " models"]

    def without_first(self, count: int = 1) -> Nodes:
        return Nodes(self.scatter[count:, count:], self.noise[count:], self.regular)


def eliminate(nodes: Nodes, j: Array | int) -> tuple[Nodes, Float[Array, "columns models"]]:
    """Regress every column on column `j`. Also gives the coefficients of those regressions."""
    row, pivot = nodes.scatter[j], nodes.scatter[j, j]
    regular = nodes.regular & (pivot.high > nodes.noise[j])
    ratio = row / choose(regular, pivot, pivot.map(jnp.ones_like))[None]
    ratio = lax.optimization_barrier(ratio.map(lambda word: jnp.where(regular[None], word, 0)))
    noise = nodes.noise + lax.stop_gradient(ratio.high) ** 2 * nodes.noise[j][None]
    return Nodes(nodes.scatter - ratio[:, None] * row[None], noise, regular), ratio.value


def follow(
    nodes: Nodes, included: Bool[Array, " steps"], skip_singular: bool = False
) -> tuple[Nodes, Array]:
    """Decide the first columns of a single node. Gives what is left, and the ratios on the way."""

    def step(nodes: Nodes, column: tuple[Array, Array]) -> tuple[Nodes, Array]:
        taken, ratio = eliminate(nodes, column[0])
        wanted = column[1] & taken.regular[0] if skip_singular else column[1]
        return choose(wanted, taken, nodes), jnp.where(wanted, ratio[:, 0], 0)

    nodes, ratios = lax.scan(step, nodes, (lax.iota(jnp.int32, len(included)), included))
    return nodes.without_first(len(included)), ratios


def branch(nodes: Nodes) -> tuple[Nodes, list[Array]]:
    """Decide every column both ways. Model `i` includes column `j` if bit `j` of `i` is set."""
    ratios = []
    while len(nodes.noise) > 1:
        taken, ratio = eliminate(nodes, 0)
        halves = nodes.without_first(), taken.without_first()
        nodes = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=-1), *halves)
        ratios.append(ratio)
    return nodes, ratios


def weighted_sums(
    weights: Float[Array, " models"], branched: list[Array], followed: Float[Array, "steps columns"]
) -> tuple[Float[Array, " p"], Float[Array, " branched"]]:
    """The weighted sum of all models' slopes, and the weight that includes each branched column."""
    # Back substitution on (slopes, -1), for all the models below a node at once.
    line, included = -weights[None], []
    for ratio in reversed(branched):
        skipped, taken = jnp.split(line, 2, axis=1)
        included.append(-taken[-1].sum())
        line = jnp.concatenate([-(ratio[1:] * taken).sum(0, keepdims=True), skipped + taken])
    return all_slopes(line[:, 0], followed), jnp.array(included[::-1], weights.dtype)


def all_slopes(line: Array, followed: Float[Array, "steps columns"]) -> Float[Array, " p"]:
    """With those of the `followed` columns, by back substitution on the later `(slopes, -1)`."""

    def step(line: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        return line.at[column[0]].set(-(column[1] * line).sum()), None

    steps = jnp.arange(len(followed))
    return lax.scan(step, jnp.pad(line, (len(steps), 0)), (steps, followed), reverse=True)[0][:-1]
