import jax
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture
def float32():
    """JAX's default, with float64 off."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """Each program maps memory, and a process may hold only so many mappings."""
    yield
    jax.clear_caches()


@pytest.fixture
def lenient():
    """JAX's default promotion rules, which NumPyro and users' own code rely on."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
