"""Simulation studies: one function makes one data set, and a whole study comes back."""

from jaxreg.simulation._measures import Estimate
from jaxreg.simulation._replicate import Replicate
from jaxreg.simulation._run import grid, run
from jaxreg.simulation._study import Study

__all__ = ["Estimate", "Replicate", "Study", "grid", "run"]
