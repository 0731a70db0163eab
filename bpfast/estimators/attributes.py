"""Fitted attributes that are the network's own, so that the two can never disagree."""

from typing import Any


class OnNetwork:
    """A fitted attribute that lives on `network_`, and on the estimator until there is one."""

    def __init__(self, name_there: str) -> None:
        self._there = name_there

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        if "network_" in vars(model):
            return getattr(model.network_, self._there)
        if self._name in vars(model):
            return vars(model)[self._name]
        raise AttributeError(f"{type(model).__name__!r} object has no attribute {self._name!r}")

    def __set__(self, model: Any, value: Any) -> None:
        if "network_" in vars(model):
            setattr(model.network_, self._there, value)
        else:
            vars(model)[self._name] = value

    def __delete__(self, model: Any) -> None:
        self.__get__(model)
        if "network_" in vars(model):
            model.__dict__.update({name: getattr(model, name) for name in ON_NETWORK})
            del model.network_
        del vars(model)[self._name]


ON_NETWORK = ("coefs_", "intercepts_", "out_activation_", "loss_curve_")
