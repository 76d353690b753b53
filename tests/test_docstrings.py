import doctest
import importlib
import pkgutil

import jax
import numpy as np
import pytest

import jaxreg

MODULES = [
    importlib.import_module(info.name) for info in pkgutil.walk_packages(jaxreg.__path__, "jaxreg.")
]
NAMES = {"jax": jax, "jaxreg": jaxreg, "np": np}
FOUND = [
    test
    for module in MODULES
    for test in doctest.DocTestFinder().find(module, extraglobs=NAMES)
    if test.examples
]


@pytest.mark.usefixtures("defaults")
@pytest.mark.parametrize("example", FOUND, ids=lambda example: example.name)
def test_the_example_prints_what_it_says(example):
    report = []
    result = doctest.DocTestRunner().run(example, out=report.append)
    assert not result.failed, "".join(report)
