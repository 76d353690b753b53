"""Imports of the packages that only some features need."""

import importlib
from typing import Any


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f'This needs {module}. Install it with: pip install "jaxreg[{extra}]"'
        raise ModuleNotFoundError(message, name=module) from error
