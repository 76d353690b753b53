"""Most tests run in float64 with strict promotion, on one device, and with LLVM's optimiser off.

That saves a third of the compiling. Modules marked `optimised` have it on, since it can change
rounding, and those that use `defaults` have a user's settings.
"""

import gc
import itertools

import jax
import pytest

STRICT = {
    "jax_enable_x64": True,
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
}
_MODULES = itertools.count(1)
DEFAULTS = {name: jax.config.values[name] for name in STRICT}


def _set(settings):
    for name, value in settings.items():
        jax.config.update(name, value)


_set(STRICT)
# Tracing makes many objects and their source locations, and neither is worth the time here.
gc.set_threshold(200_000, 50, 1000)
jax.config.update("jax_traceback_in_locations_limit", 0)


@pytest.fixture(autouse=True, scope="session")
def _share_compiled_programs(request):
    """Among modules and workers, and from one run to the next."""
    if cache := getattr(request.config, "cache", None):
        jax.config.update("jax_compilation_cache_dir", str(cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(autouse=True, scope="module")
def _compile_for_the_module(request):
    """Programs are forgotten now and then: each maps memory, and Linux limits the mappings."""
    unoptimised = request.node.get_closest_marker("optimised") is None
    if (
        unoptimised != jax.config.values["jax_disable_most_optimizations"]
        or next(_MODULES) % 5 == 0
    ):
        jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", unoptimised)


@pytest.fixture
def float32():
    """JAX's default, with float64 off."""
    with jax.enable_x64(False):
        yield


@pytest.fixture
def lenient():
    """JAX's default promotion rules, which NumPyro and users' own code rely on."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def defaults():
    """JAX's own settings, which the test may change as a program would."""
    _set(DEFAULTS)
    yield
    _set(STRICT)
