"""Pictures, on matplotlib. Each function draws on `ax`, or on new axes, and returns them.

Wherever one takes `fit`, that is a posterior or the result of `jaxreg.formula.fit`.
"""

from jaxreg.plot._checks import inclusion, mcmc_density, mcmc_qq, study
from jaxreg.plot._posterior import density, ellipse, forest, line
from jaxreg.plot._residuals import added, leverage, qq, residuals, scale_location

__all__ = [
    "added",
    "density",
    "ellipse",
    "forest",
    "inclusion",
    "leverage",
    "line",
    "mcmc_density",
    "mcmc_qq",
    "qq",
    "residuals",
    "scale_location",
    "study",
]
