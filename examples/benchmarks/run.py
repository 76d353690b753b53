"""Print the tables of docs/performance.md, on whichever device JAX finds.

python examples/benchmarks/run.py [suite ...]
"""

import importlib
import sys

import jax

jax.config.update("jax_enable_x64", True)

# Studies come first, since they report the process's peak memory.
SUITES = [
    "studies",
    "waits",
    "fits",
    "answers",
    "models",
    "priors",
    "tables",
    "surface",
    "functions",
    "families",
]

if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for suite in sys.argv[1:] or SUITES:
        importlib.import_module(suite).main()
        jax.clear_caches()
