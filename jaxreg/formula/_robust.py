"""A formula's fit with a sandwich in place of its own errors."""

import dataclasses

from jaxtyping import Array, Float

from jaxreg._inference.robust import Sandwich
from jaxreg._model.marginals import Marginals
from jaxreg.formula._coefficients import Coefficients


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RobustFit(Coefficients, Marginals):
    """The result of `Fit.sandwich`. It prints as its summary.

    It has the numbers of `jaxreg.sandwich`'s result, and `summary`, `f_test`, `contrast` and
    `predict_mean` as a `Fit` has them.

    >>> frame = {"y": [1.0, 3.5, 4.0, 6.5, 7.0], "x": [1, 2, 3, 4, 5], "site": list("aabbc")}
    >>> robust = jaxreg.formula.fit("y ~ x", frame).sandwich(clusters="site")
    >>> print(robust.names, robust.df)
    ['Intercept', 'x'] 2.0
    """

    posterior: Sandwich
    """What `jaxreg.sandwich` gives on the encoded rows."""
    df: Float[Array, ""] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        own = self.posterior
        vars(self).update(coef=own.coef, se=own.se, df=own.df, status=own.status, _df=own._df)
