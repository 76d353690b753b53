"""A formula's fit with a sandwich in place of its own errors."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from jaxreg._inference.robust import Sandwich
from jaxreg._report.table import Table, Tabular

if TYPE_CHECKING:
    from jaxreg.formula._fit import Fit

_OF_SANDWICH = "coef", "se", "df", "t", "p_values", "log_p_values", "interval", "status", "ok"
_OF_FIT = "formula", "names", "terms", "summary", "f_test", "contrast", "predict_mean"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RobustFit(Tabular):
    """The result of `Fit.sandwich`. It prints as its summary.

    It has the numbers of `jaxreg.sandwich`'s result, and `summary`, `f_test`, `contrast` and
    `predict_mean` as a `Fit` has them.
    """

    _fit: Fit
    posterior: Sandwich

    def table(self) -> Table:
        return self._fit.summary()

    def __getattr__(self, name: str) -> Any:
        if name in _OF_SANDWICH + _OF_FIT:
            return getattr(self._fit if name in _OF_FIT else self.posterior, name)
        raise AttributeError(
            f"A sandwich has no {name!r}. It has {', '.join(_OF_SANDWICH + _OF_FIT)}."
        )
