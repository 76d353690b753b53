"""The way into the solver: one regression, from its rows or from their sums.

    solve                 here         the derivative rule, whose formulas are in `derivatives`
    solve_one             batching     the rule for `vmap`, and the split among devices
    solve_batch           methods      the chunks, and the choice among three methods
    products, eliminate   products, factor     the arithmetic

`problem` has the types that go in and out, `accuracy` every bound that decides something, and
`tuning` every constant that only changes the speed.
"""

import functools

import jax

from jaxreg._least_squares.batching import solve_one
from jaxreg._least_squares.derivatives import tangent
from jaxreg._least_squares.problem import Problem, Solution


@jax.custom_jvp
def solve(problem: Problem) -> Solution:
    """It works under any transformation, and never raises on values."""
    return solve_one(problem)


@functools.partial(solve.defjvp, symbolic_zeros=True)
def _rule(primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Solution, Solution]:
    solution = solve(*primals)
    return solution, tangent(*primals, *tangents, solution)
