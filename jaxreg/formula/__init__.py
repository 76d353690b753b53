"""Formulas and data frames, on formulaic. A formula is code: never take one from a stranger."""

from jaxreg.formula._fit import Fit, compare, fit

__all__ = ["Fit", "compare", "fit"]
