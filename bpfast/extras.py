"""Optional libraries."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import a module, or say which of bpfast's extras brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module.partition('.')[0]}, which comes with the extra bpfast[{extra}]. "
            f"In bpfast's folder, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
