"""What an analyst waits for in a fresh process, with compiling included."""

import json
import subprocess
import sys
import tempfile

import jax
import numpy as np
import pandas as pd
from timing import heading, ms, once, problems, row

import jaxreg.formula

MODELS = {
    "the first model": ("y ~ a + b", 150),
    "other terms and rows": ("y ~ a * g + c", 230),
    "other rows only": ("y ~ a * g + c", 97),
    "the first with over 1,024 rows": ("y ~ a + g", 3000),
}


def analyse(formula, frame):
    fitted = jaxreg.formula.fit(formula, frame)
    return (
        str(fitted),
        str(fitted.anova()),
        fitted.predict(frame[:9]).interval(),
        fitted.influence(),
    )


def in_this_process(precision, cache):
    """Prints the seconds for each model, and last the unit."""
    jax.config.update("jax_enable_x64", precision == "float64")
    if cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.devices()
    times = []
    for formula, n in MODELS.values():
        X, y = problems(n, 3)
        frame = pd.DataFrame(X, columns=list("abc")).assign(y=y, g=np.resize(list("uvw"), n))
        times.append(once(analyse, formula, frame))
    jax.config.update("jax_enable_compilation_cache", False)
    import peers  # and Numba with it, which the times above should not feel

    units = [once(jax.jit(jax.vmap(peers.cholesky)), *problems(1000, 50, p)) for p in (3, 4, 5)]
    print(json.dumps([*times, np.median(units)]))


def in_fresh_processes(*arguments):
    """The medians of five, since one compilation varies by a third."""
    command = [sys.executable, __file__, *arguments]
    return np.median([json.loads(subprocess.check_output(command)) for _ in range(5)], axis=0)


def main():
    with tempfile.TemporaryDirectory() as cache:
        runs = [("float64", ""), ("float32", ""), ("float32", cache)]
        found = [in_fresh_processes(*run) for run in runs]
    heading("Model", "float64, ms", "Units", "float32, ms", "Units", "With the disk cache, ms")
    for i, name in enumerate(MODELS):
        cells = [cell for t in found[:2] for cell in (ms(t[i]), f"{t[i] / t[-1]:.1f}")]
        row(name, *cells, ms(found[2][i]))


if __name__ == "__main__":
    in_this_process(*sys.argv[1:])
