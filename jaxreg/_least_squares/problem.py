"""What goes into the solver, and what comes out."""

import enum
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxreg._arithmetic.double import Double
from jaxreg._jax.records import record, shared, static
from jaxreg._least_squares.factor import Factor
from jaxreg._least_squares.sums import Columns, Sums


class Method(enum.IntEnum):
    """The dearest one that a regression needed. `methods.py` describes them."""

    ONE_PASS = 1
    RESIDUALS = 2
    DOUBLE_WORDS = 3


@record
class Rows:
    """Weights are absent, boolean or numbers. A row of weight 0 may hold anything."""

    X: Float[Array, "n p"] = shared()
    y: Float[Array, " n"]
    weights: Shaped[Array, " n"] | None = shared()
    x_digits: Any = shared()  # the `.origin` and `.eps` of each column; None for plain float64
    y_digits: Any
    by_column: bool = static()  # whether many responses lie in memory as (n, m)


@record
class Summed:
    """How sums were rounded that were not added up in double words."""

    error: Float[Array, ""] = shared()  # relative to these sums of squares about their shifts
    of_x: Float[Array, " p"] = shared()
    of_y: Float[Array, " 1"]


@record
class Problem:
    """One regression, from its rows or else from their sums."""

    rows: Rows | None
    sums: Sums | None
    summed: Summed | None  # only with the first method, which then says if it is settled
    count: Float[Array, ""] = shared()  # of the rows that are in
    columns: Bool[Array, " p"] | None = shared()  # those that are wanted, if not all
    intercept: bool = static()
    independent: bool = static()  # whether to leave out the columns that would make it fail
    only: Method | None = static()  # a method to compile with no dearer one behind it
    is_candidate: bool = static()  # whether the response is a column to be added to the design

    @property
    def p(self) -> int:
        return (self.rows.X if self.rows else self.sums.x.unit).shape[-1]  # type: ignore[union-attr]

    @property
    def given_sums(self) -> Sums:
        assert self.sums is not None
        return self.sums

    @property
    def digits(self) -> tuple[Any, Any]:
        assert self.rows is not None
        return self.rows.x_digits, self.rows.y_digits

    @property
    def eps(self) -> tuple[Any, Any]:
        x, y = self.digits
        return x and x.eps, y and y.eps

    @property
    def is_coarse(self) -> bool:
        """Whether some of the data may have come in a narrower type than float64."""
        return self.rows is None or self.rows.x_digits is not None


class Estimates(NamedTuple):
    """NaN if the fit failed. An exact fit has its `coef`, and zeros for the scales."""

    coef: Float[Array, " k"]
    se: Float[Array, " k"]
    s: Float[Array, ""]


@record
class Solution:
    """The factor has stand-ins where there is none. The rest is for the reference prior."""

    sums: Sums
    factor: Factor
    # `log det factor.inverse`, whose derivative is far cheaper than the factor's.
    log_root: Float[Array, ""] = shared()
    design_status: Int[Array, ""] = shared()
    status: Int[Array, ""]
    estimates: Estimates
    method: Int[Array, ""]
    is_settled: Bool[Array, ""]  # False if it needed more than the `only` method that it was given

    @staticmethod
    def layout(problem: Problem) -> Solution:
        """The shapes and types for one regression."""
        p, dtype = problem.p, problem.count.dtype

        def of(*shape: int, kind: Any = dtype) -> Any:
            return jax.ShapeDtypeStruct(shape, kind)

        def double(*shape: int) -> Double:
            return Double(of(*shape), of(*shape))

        x, y = (Columns(double(c), of(c), of(c), of(c), of(c), of(c)) for c in (p, 1))
        flag, code, k = of(kind=bool), of(kind=np.int8), p + problem.intercept
        sums = Sums(
            double(),
            x,
            double(p, p),
            y,
            double(p),
            double(1),
            of(),
            flag,
            flag,
            flag,
            flag,
            of(p, kind=bool),
        )
        of_design = of(p, p), of(p, kind=bool), double(p), of(p), of()
        factor = Factor(*of_design, double(), of(p), of(), of(p), of())
        return Solution(sums, factor, of(), code, code, Estimates(of(k), of(k), of()), code, flag)
