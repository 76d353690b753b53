import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
from oracle import ROOT

import jaxreg
from jaxreg._optional import optional

LAYERS = [
    "_optional",
    "_jax",
    "_arithmetic",
    "_special",
    "_least_squares",
    "_report",
    "_inputs",
    "_distributions",
    "_model",
    "_inference",
]
PACKAGE = Path(jaxreg.__file__).parent


def test_imports_go_one_way_and_use_only_public_jax():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).with_suffix("").parts[0]
        allowed = {own, *(LAYERS[: LAYERS.index(own)] if own in LAYERS else LAYERS)}
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxreg."):
                assert node.module.split(".")[1] in allowed, (path, node.module)
        assert "jax._src" not in path.read_text()


def test_only_the_model_reads_a_posteriors_private_fields():
    private = {
        name
        for name in dir(jaxreg.Posterior) + list(jaxreg.Posterior.__annotations__)
        if re.fullmatch("_[a-z].*", name)
    }
    for path in PACKAGE.rglob("*.py"):
        read = set(re.findall(r"\bpost(?:\.moments)?\.(_\w+)", path.read_text()))
        assert path.parent.name == "_model" or not read & {*private, "_sums", "_count"}, path


def test_importing_changes_no_setting_and_loads_nothing_optional():
    script = (
        "import sys, jax; before = dict(jax.config.values), set(sys.modules); import jaxreg\n"
        "assert dict(jax.config.values) == before[0]\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before[1]})"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    required = {"jax", "jaxtyping", "numpy", "wadler_lindig", *sys.stdlib_module_names}
    assert set(loaded.stdout.split()) - required == {"jaxreg"}


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "formulaic", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "jaxreg\[formula\]"'):
        optional("formulaic", "formula")


@pytest.mark.parametrize("name", ["", "mcmc", "simulation", "formula", "plot"])
def test_the_reference_covers_every_public_name(name):
    module, text = getattr(jaxreg, name) if name else jaxreg, (ROOT / "docs" / "api.md").read_text()
    prefix = f"{name}." if name else ""
    assert [
        public for public in module.__all__ if not re.search(rf"`{prefix}{public}[`(]", text)
    ] == []
