"""What all of bpfast's estimators share."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data
from wrapt import register_post_import_hook

from bpfast import catalog, rules
from bpfast.codec import records
from bpfast.codec.records import ABSENT, Field
from bpfast.data.arrays import FLOAT32, FLOAT64, as_csr, as_numbers, is_sparse, plain_numbers
from bpfast.engine.platform.atomic import Claim
from bpfast.estimators.observers import CallbackSupportMixin, has_callbacks, with_callbacks
from bpfast.training.transaction import Transaction


def fitted(rule: rules.Rule, attribute: str | None = None) -> Field:
    """A field that an estimator lacks before its fit."""
    return Field(rule, ABSENT, attribute)


_SEEN = {
    "n_features_in_": fitted(rules.COUNT),
    "feature_names_in_": fitted(records.array("O")),
    "output_config": fitted(records.instance(dict), "_sklearn_output_config"),
}


def _tell_skl2onnx(kind: type, skl2onnx: object) -> None:
    # It converts only the classes in its table, and has no way to discover others.
    import_module("bpfast.formats.skl2onnx_converter").register(kind, skl2onnx)


class Estimator(records.Record, CallbackSupportMixin, BaseEstimator):
    """Checks parameters against `_rules`, and fits on a draft of itself.

    It stores its parameters, which take their defaults where a file lacks them, and `_fitted`.
    """

    _rules: ClassVar[Mapping[str, rules.Rule]]
    _fitted: ClassVar[Mapping[str, Field]] = {}
    # The attributes that a model has if it has the first of them.
    _essential: ClassVar[tuple[str, ...]] = ()
    # scikit-learn's wiring of an estimator into one process's program.
    _unsaved = ("_skl_callbacks", "_callback_fit_ctx", "_parent_callback_ctx", "_metadata_request")
    precision: str

    def __init_subclass__(cls, **options: Any) -> None:
        if "kind" in options:
            defaults = inspect.signature(cls.__init__).parameters
            parameters = {k: Field(rule, defaults[k].default) for k, rule in cls._rules.items()}
            cls._stored = {**parameters, **_SEEN, **cls._fitted}
        super().__init_subclass__(**options)
        if hasattr(cls, "fitted_network"):
            register_post_import_hook(partial(_tell_skl2onnx, cls), "skl2onnx")

    def _check_whole(self) -> None:
        found = vars(self)
        if self._essential[0] in found and (lacking := set(self._essential) - set(found)):
            raise ValueError(f"{type(self).__name__} lacks {sorted(lacking)}.")
        if any(name in found and not len(found[name]) for name in ("classes_", "networks_")):
            raise ValueError("The model has no classes, or no networks.")

    def __sklearn_is_fitted__(self) -> bool:
        return self._essential[0] in self.__dict__

    def _keep(self, parameters: dict[str, Any]) -> None:
        """Store a constructor's `locals()`."""
        self.__dict__.update((name, value) for name, value in parameters.items() if name != "self")

    def _check_parameters(self) -> None:
        rules.check(type(self).__name__, self._rules, vars(self))

    def _transact(self, work: Callable[..., None], *arguments: Any, goes_on: bool = False) -> None:
        """Run `work(draft, transaction, *arguments)`, where the draft is a shallow copy.

        A fitted model stays in view until the end, unless the work `goes_on` from it.
        """
        shows = goes_on or not self.__sklearn_is_fitted__()
        with Claim(self), Transaction(self, shows) as transaction:
            if has_callbacks(self):
                with_callbacks(lambda _: work(transaction.draft, transaction, *arguments))(
                    transaction.visible
                )
            else:
                work(transaction.draft, transaction, *arguments)

    def _pinned(self) -> Self:
        """This estimator with its present attributes, which a refit's commit will leave alone."""
        view = object.__new__(type(self))
        view.__dict__ = self.__dict__
        return view

    def _table(self, X: Any, *, reset: bool = False) -> Any:
        """X as `arrays.as_table` gives it, with its width and names checked or recorded.

        Well-formed numbers take a short path, and an array is not copied. The engine checks values.
        """
        rows, state = _plain_table(X), self.__dict__
        if rows is None:
            X = as_csr(X, "X") if is_sparse(X) else X
            X = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=(FLOAT64, FLOAT32))
            return X if is_sparse(X) else as_numbers(X, "X")
        names = np.asarray(X.columns, object).tolist() if hasattr(X, "columns") else None
        if reset and names is None:
            state.pop("feature_names_in_", None)
            self.n_features_in_ = rows.shape[1]
        elif reset or rows.shape[1] != state.get("n_features_in_") or not self._has_names(names):
            validate_data(self, X, reset=reset, skip_check_array=True)
        return rows

    def _has_names(self, names: list[Any] | None) -> bool:
        """Whether columns with these names are surely those of the fit."""
        seen = self.__dict__.get("feature_names_in_")
        if seen is None:
            return names is None or all(type(name) is int for name in names)
        return names == list(seen)


def _plain_table(X: Any) -> Any:
    """X as a table, if scikit-learn would have nothing to convert or refuse but its values."""
    rows = X if isinstance(X, np.ndarray) else plain_numbers(X)
    if rows is not None:
        is_plain = rows.ndim == 2 and rows.size and rows.dtype.kind in "biuf"
        return as_numbers(rows, "X") if is_plain else None
    is_plain = is_sparse(X) and X.ndim == 2 and 0 not in X.shape and X.dtype in (FLOAT64, FLOAT32)
    return as_csr(X, "X") if is_plain else None


def is_stochastic(model: Any) -> bool:
    """Whether an estimator has `partial_fit`."""
    if isinstance(model.solver, str) and model.solver in catalog.QUASI_NEWTON:
        raise AttributeError(
            f"partial_fit needs a solver such as 'sgd' or 'adam', but solver is {model.solver!r}."
        )
    return True


def check_validation_arguments(X_val: Any, y_val: Any, sample_weight_val: Any) -> None:
    if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
        raise ValueError("X_val and y_val go together, and sample_weight_val needs both.")


def check_lengths(table: Any, y: Any, name: str) -> None:
    if y.shape[0] != table.shape[0]:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {name} has "
            f"{y.shape[0]}, but there are {table.shape[0]} rows."
        )
