import doctest
import importlib
import inspect
import pkgutil
import re
import typing

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxreg

MODULES = [
    importlib.import_module(info.name) for info in pkgutil.walk_packages(jaxreg.__path__, "jaxreg.")
]
NAMES = {"jax": jax, "jaxreg": jaxreg, "np": np}
COSTLY = "jaxreg.mcmc", "jaxreg.plot", "jaxreg.simulation"
EXAMPLES = [
    pytest.param(test, id=test.name, marks=[pytest.mark.slow] * test.name.startswith(COSTLY))
    for module in MODULES
    for test in doctest.DocTestFinder().find(module, extraglobs=NAMES)
    if test.examples
]
EXPORTED = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxreg, jaxreg.formula, jaxreg.mcmc, jaxreg.plot, jaxreg.simulation)
    for name in module.__all__
}
# Users get these back and never build them, so their constructors' arguments need no words.
NEVER_BUILT = {
    jaxreg.FitError,
    jaxreg.Moments,
    jaxreg.Posterior,
    jaxreg.Status,
    jaxreg.formula.Fit,
    jaxreg.formula.GroupedFit,
    jaxreg.mcmc.Report,
    jaxreg.simulation.Study,
}


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == "jaxreg"


def docstring(thing):
    """As `help` shows it, but not the signature that a dataclass or a named tuple makes up."""
    text = (thing.__doc__ if inspect.isclass(thing) else inspect.getdoc(thing)) or ""
    return "" if text.startswith(f"{thing.__name__}(") else text


def members(cls):
    """Its public methods, and the functions behind its public properties."""
    for name, member in inspect.getmembers(cls):
        function = member.fget if isinstance(member, property) else member
        if not name.startswith("_") and inspect.isroutine(function) and is_ours(function):
            yield name, function, isinstance(member, property)


def classes_in(hint):
    if inspect.isclass(hint) and is_ours(hint):
        yield hint
    for argument in typing.get_args(hint):
        yield from classes_in(argument)


def public_classes():
    """Those exported, and those that a public function, method or property says it returns."""
    found, waiting = {}, list(EXPORTED.values())
    while waiting:
        thing = waiting.pop()
        if not inspect.isclass(thing):
            waiting += classes_in(typing.get_type_hints(thing).get("return"))
        elif thing not in found:
            found[thing] = None
            waiting += [function for _, function, _ in members(thing)]
    return sorted(found, key=lambda cls: cls.__name__)


CLASSES = public_classes()
PUBLIC = {name: (thing, None) for name, thing in EXPORTED.items()} | {
    f"{cls.__name__}.{name}": (function, cls)
    for cls in CLASSES
    for name, function, is_property in members(cls)
    if not is_property
}


@pytest.fixture
def _no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.usefixtures("defaults", "_no_windows")
@pytest.mark.parametrize("example", EXAMPLES)
def test_the_example_prints_what_it_says(example):
    report = []
    result = doctest.DocTestRunner().run(example, out=report.append)
    assert not result.failed, "".join(report)


def test_results_that_are_not_exported_count_as_public():
    assert {"Anova.table", "Means.differences", "RobustFit.f_test", "Table.to_frame"} <= {*PUBLIC}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_names_every_argument(name):
    thing = PUBLIC[name][0]
    prose = docstring(thing).partition(">>>")[0]
    arguments = () if thing in NEVER_BUILT else inspect.signature(thing).parameters
    assert prose.strip()
    assert {*arguments} - {"self", *re.findall(r"\w+", prose)} == set()


@pytest.mark.parametrize("name", PUBLIC)
def test_there_is_an_example_on_it_or_its_class(name):
    thing, cls = PUBLIC[name]
    places = [thing, *filter(is_ours, cls.__mro__ if cls else ())]
    assert any(">>>" in docstring(place) for place in places)


def test_every_annotation_can_be_evaluated():
    constructors = [cls.__init__ for cls in {*CLASSES} & {*EXPORTED.values()} - NEVER_BUILT]
    methods = [function for cls in CLASSES for _, function, _ in members(cls)]
    for thing in [*EXPORTED.values(), *CLASSES, *constructors, *methods]:
        typing.get_type_hints(thing)
