"""Multilayer networks trained by backpropagation, fast, on ordinary CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bpfast import threads as _threads

if TYPE_CHECKING:
    from bpfast.config import show_config
    from bpfast.estimators.classifier import MLPClassifier
    from bpfast.estimators.regressor import MLPRegressor
    from bpfast.gradient_check import check_gradient
    from bpfast.network import Network

__version__ = "0.1.0"
__all__ = ["MLPClassifier", "MLPRegressor", "Network", "check_gradient", "show_config"]

# Each name is imported on first use, so that `Network` never waits for scikit-learn.
_HOMES = {
    "MLPClassifier": "estimators.classifier",
    "MLPRegressor": "estimators.regressor",
    "Network": "network",
    "check_gradient": "gradient_check",
    "show_config": "config",
}

_threads.register_controller(__version__)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
