"""Exact Bayesian linear regression as a JAX primitive."""

import importlib
from types import ModuleType

from jaxreg._distributions.gamma import Gamma, InverseGamma
from jaxreg._distributions.multivariate_t import MultivariateT
from jaxreg._distributions.scaled_f import F
from jaxreg._distributions.student_t import Normal, StudentT
from jaxreg._inference.added import added
from jaxreg._inference.anova import anova
from jaxreg._inference.draws import sample
from jaxreg._inference.evidence import log_bayes_factor
from jaxreg._inference.hypotheses import contrast, f_test
from jaxreg._inference.influence import influence, leave_one_out
from jaxreg._inference.likelihood import deviance, fit_statistics, log_likelihood
from jaxreg._inference.model_priors import Bernoulli, BetaBinomial
from jaxreg._inference.prediction import predict, predict_joint, predict_mean
from jaxreg._inference.sandwich import sandwich
from jaxreg._inference.subsets import all_subsets
from jaxreg._inference.summary import summary
from jaxreg._least_squares.status import Status
from jaxreg._model.conjugate import Conjugate, Ridge
from jaxreg._model.diagnosis import FitError
from jaxreg._model.fit import fit, posterior
from jaxreg._model.groups import fit_groups
from jaxreg._model.moderation import moderate
from jaxreg._model.moments import Moments, discount, merge, moments
from jaxreg._model.pieces import fit_blocks, fit_each
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import GPrior, Reference
from jaxreg._model.windows import fit_rolling

__version__ = "0.2.0"
__all__ = [
    "Bernoulli",
    "BetaBinomial",
    "Conjugate",
    "F",
    "FitError",
    "GPrior",
    "Gamma",
    "InverseGamma",
    "Moments",
    "MultivariateT",
    "Normal",
    "Posterior",
    "Reference",
    "Ridge",
    "Status",
    "StudentT",
    "added",
    "all_subsets",
    "anova",
    "contrast",
    "deviance",
    "discount",
    "f_test",
    "fit",
    "fit_blocks",
    "fit_each",
    "fit_groups",
    "fit_rolling",
    "fit_statistics",
    "influence",
    "leave_one_out",
    "log_bayes_factor",
    "log_likelihood",
    "merge",
    "moderate",
    "moments",
    "posterior",
    "predict",
    "predict_joint",
    "predict_mean",
    "sample",
    "sandwich",
    "summary",
]


def __getattr__(name: str) -> ModuleType:
    """The public modules load on first use, and their dependencies with them."""
    if name in ("formula", "mcmc", "plot", "simulation"):
        return importlib.import_module(f"jaxreg.{name}")
    raise AttributeError(f"module 'jaxreg' has no attribute {name!r}")
