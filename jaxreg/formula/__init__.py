"""Formulas and data frames, on formulaic. A formula is code: never take one from a stranger."""

from jaxreg.formula._compare import compare
from jaxreg.formula._fit import Fit, fit
from jaxreg.formula._grouped import GroupedFit

__all__ = ["Fit", "GroupedFit", "compare", "fit"]
