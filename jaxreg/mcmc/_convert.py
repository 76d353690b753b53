"""Our distributions as NumPyro's."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import transforms

from jaxreg._arithmetic.triangular import triangular_root
from jaxreg._distributions.gamma import Gamma, InverseGamma, RootInverseGamma
from jaxreg._distributions.multivariate_t import MultivariateT
from jaxreg._distributions.scaled_f import F
from jaxreg._distributions.student_t import Normal, StudentT
from jaxreg._inference.predictive import Prediction
from jaxreg._inputs.arrays import known, require
from jaxreg._jax.records import is_traced


def to_numpyro(distribution: Any) -> dist.Distribution:
    """The same distribution, for use in a NumPyro model.

    Args:
        distribution: any of jaxreg's, such as `post.beta`, `post.sigma` or a prediction. A
            multivariate one must not be singular.

    >>> print(jaxreg.mcmc.to_numpyro(jaxreg.Gamma(3, 2)).mean)
    1.5
    """
    match distribution:
        case Prediction():
            return _JointlyDrawn(distribution)
        case Normal(loc, scale):
            return dist.Normal(loc, scale)
        case StudentT(df, loc, scale) if _is_infinite(df):
            return dist.Normal(jnp.broadcast_to(loc, distribution.shape), scale)
        case StudentT(df, loc, scale):
            return dist.StudentT(df, loc, scale)
        case Gamma(concentration, rate):
            return dist.Gamma(concentration, rate)
        case InverseGamma(concentration, rate):
            return dist.InverseGamma(concentration, rate)
        case RootInverseGamma(concentration=concentration, rate=rate):
            return dist.TransformedDistribution(
                dist.Gamma(concentration, rate), transforms.PowerTransform(-0.5)
            )
        case F(df1, df2):
            log_odds = transforms.SigmoidTransform().inv
            steps = [
                log_odds,
                transforms.AffineTransform(jnp.log(df2 / df1), 1),
                transforms.ExpTransform(),
            ]
            return dist.TransformedDistribution(dist.Beta(df1 / 2, df2 / 2), steps)
        case MultivariateT(df=df, loc=loc, factor=factor):
            root, regular = triangular_root(factor)
            require(
                regular.ndim > 0 or known(regular | ~jnp.isfinite(factor).all()),
                "NumPyro has no singular multivariate distribution. Convert jaxreg.contrast(post, "
                "L), for independent rows L that leave out what is fixed or not in the model.",
            )
            lower = root.mT * jnp.sign(jnp.diagonal(root, axis1=-2, axis2=-1))[..., None, :]
            lower = jnp.where(regular[..., None, None], lower, jnp.nan)
            if _is_infinite(df):
                return dist.MultivariateNormal(loc, scale_tril=lower)
            return dist.MultivariateStudentT(df, loc, lower)
    raise TypeError(
        f"Expected a jaxreg distribution, such as post.beta. Got {type(distribution).__name__}."
    )


def _is_infinite(df: Any) -> bool:
    """NumPyro's T gives NaN there."""
    return not is_traced(df) and bool(np.isposinf(df).all())


class _JointlyDrawn(dist.StudentT):
    """Each row has its own density, and the rows of a draw share one `β` and one `σ`."""

    pytree_data_fields = ("prediction",)

    def __init__(self, prediction: Prediction):
        self.prediction = prediction
        super().__init__(prediction.df, prediction.loc, prediction.scale)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return self.prediction.sample(key, sample_shape)

    @property
    def variance(self) -> Any:
        return self.prediction.variance

    def log_prob(self, value: Any) -> Any:
        return self.prediction._alone().log_prob(value)
