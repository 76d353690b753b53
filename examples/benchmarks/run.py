"""Print the tables of docs/performance.md, on whichever device JAX finds.

python examples/benchmarks/run.py [fits] [answers] [models] [priors] [studies] [tables] [surface]
"""

import importlib
import sys

import jax

jax.config.update("jax_enable_x64", True)

if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    # Studies come first, since they report the process's peak memory.
    for suite in sys.argv[1:] or [
        "studies",
        "fits",
        "answers",
        "models",
        "priors",
        "tables",
        "surface",
    ]:
        importlib.import_module(suite).main()
