"""NumPyro's NUTS on a standardised problem, as one compiled program.

Compiling it takes far longer than running it. So the program both starts and continues a chain,
takes the data as an argument, and leaves the seeds and the starting points to NumPy.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32
from numpyro.infer import NUTS
from numpyro.infer.util import log_density
from tqdm import tqdm

from jaxreg._jax.records import choose
from jaxreg.mcmc._model import Problem, sites

STEPS_AT_A_TIME = 100
# Up to so many values in the design, a CPU runs the chains in turn, which compiles far sooner.
SMALL_DESIGN = 2000


class Chain(NamedTuple):
    """What one call of the program hands to the next. NUTS makes the rest of its state anew."""

    steps: Int[Array, ""]
    position: Float[Array, " size"]
    adaptation: Any


def run_chains(
    key: PRNGKeyArray, problem: Problem, chains: int, warmup: int, draws: int, progress: bool
) -> list[np.ndarray]:
    """`beta`, `phi` and whether the step diverged, each with the leading axes `(chains, draws)`."""
    rng, visited = np.random.default_rng(np.asarray(jax.random.key_data(key))), []
    size = problem.design.shape[1] + (not _is_sigma_known(problem))
    starts = rng.uniform(-2, 2, (chains, size)).astype(problem.design.dtype)
    layout = _layout.eval_shape(problem, starts[0], warmup)
    blank = jax.tree.map(lambda leaf: np.zeros((chains, *leaf.shape), leaf.dtype), layout)
    problem, state = jax.device_put((problem, blank._replace(position=starts)))
    is_small = jax.default_backend() == "cpu" and problem.design.size <= SMALL_DESIGN
    advance = _in_turn if is_small else _side_by_side
    with tqdm(total=warmup + draws, desc=f"NUTS, {chains} chains", disable=not progress) as bar:
        for done in range(0, warmup + draws, STEPS_AT_A_TIME):
            seeds = rng.integers(2**32, size=(chains, 2), dtype=np.uint32)
            state, steps = advance(problem, state, seeds, warmup)
            visited.append(jax.device_get(steps))
            bar.update(min(STEPS_AT_A_TIME, warmup + draws - done))
    kept = slice(warmup, warmup + draws)
    return [np.concatenate(parts, axis=1)[:, kept] for parts in zip(*visited, strict=True)]


# LLVM's further passes would add half to the compiling, and a small design runs no faster for them.
@functools.partial(
    jax.jit, static_argnums=3, compiler_options={"xla_backend_optimization_level": 1}
)
def _in_turn(problem: Problem, chains: Chain, seeds: Array, warmup: int) -> tuple[Chain, Any]:
    return jax.lax.map(lambda own: _advance(problem, warmup, *own), (chains, seeds))


@functools.partial(jax.jit, static_argnums=3)
def _side_by_side(problem: Problem, chains: Chain, seeds: Array, warmup: int) -> tuple[Chain, Any]:
    return jax.vmap(functools.partial(_advance, problem, warmup))(chains, seeds)


@functools.partial(jax.jit, static_argnums=2)
def _layout(problem: Problem, position: Array, warmup: int) -> Chain:
    return _as_chain(_kernel(problem, jax.random.key(0), position, warmup)[1])


def _advance(
    problem: Problem, warmup: int, chain: Chain, seed: UInt32[Array, "2"]
) -> tuple[Chain, tuple[Array, Array, Array]]:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    kernel, state = _kernel(problem, key, chain.position, warmup)
    adaptation = choose(chain.steps == 0, _as_chain(state).adaptation, chain.adaptation)
    state = state._replace(i=chain.steps, rng_key=key, adapt_state=adaptation._replace(rng_key=key))

    def step(state: Any, _: None) -> tuple[Any, tuple[Array, Array, Array]]:
        state = kernel.sample(state, (), {})
        at = _parameters(problem, state.z)
        return state, (at["beta"], at["phi"], state.diverging)

    state, visited = jax.lax.scan(step, state, length=STEPS_AT_A_TIME)
    return _as_chain(state), visited


def _as_chain(state: Any) -> Chain:
    """The adaptation's key serves only a search for step sizes, which is off."""
    return Chain(state.i, state.z, state.adapt_state._replace(rng_key=None))


def _kernel(problem: Problem, key: Array, position: Array, warmup: int) -> tuple[NUTS, Any]:
    k = problem.design.shape[1]

    def potential(position: Array) -> Array:
        at = _parameters(problem, position)
        log_jacobian = jnp.log(at["phi"]) * (1 - k / 2)
        return -log_density(sites, (problem,), {}, at)[0] - log_jacobian

    kernel = NUTS(potential_fn=potential)
    return kernel, kernel.init(key, warmup, position, (), {})


def _parameters(problem: Problem, position: Array) -> dict[str, Array]:
    """`β` moves in units of σ, which straightens the funnel that few degrees of freedom make."""
    if _is_sigma_known(problem):
        return {"beta": position, "phi": jnp.ones((), position.dtype)}
    log_phi = position[0] * jax.lax.rsqrt(1 + (problem.weights != 0).sum(dtype=position.dtype) / 8)
    return {"beta": position[1:] * jnp.exp(-log_phi / 2), "phi": jnp.exp(log_phi)}


def _is_sigma_known(problem: Problem) -> bool:
    return problem.gamma is not None and problem.gamma[0] is None
