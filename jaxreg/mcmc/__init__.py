"""The same model in NumPyro: as a check on the closed form, and as a block of larger models."""

from jaxreg.mcmc._arviz import collapsed_to_arviz, to_arviz
from jaxreg.mcmc._collapsed import collapsed, collapsed_posteriors
from jaxreg.mcmc._compare import Report, compare
from jaxreg.mcmc._convert import to_numpyro
from jaxreg.mcmc._cross_check import cross_check
from jaxreg.mcmc._model import model

__all__ = [
    "Report",
    "collapsed",
    "collapsed_posteriors",
    "collapsed_to_arviz",
    "compare",
    "cross_check",
    "model",
    "to_arviz",
    "to_numpyro",
]
