"""What all of bpfast's estimators share."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.utils.validation import validate_data

from bpfast import records, rules
from bpfast.data.arrays import FLOAT32, FLOAT64, as_csr, as_numbers, is_sparse
from bpfast.engine.source import READABLE_DTYPES
from bpfast.threads import Exclusive

_SEEN = {
    "n_features_in_": rules.COUNT,
    "feature_names_in_": records.array("O"),
    "_sklearn_output_config": records.instance(dict),
}


class Estimator(records.Record, CallbackSupportMixin, BaseEstimator):
    """Checks parameters against `_rules`, and makes a failed fit leave no trace."""

    _rules: ClassVar[Mapping[str, rules.Rule]]
    # The fitted attributes that a saved file may hold, and those that it must if it holds any.
    _fitted: ClassVar[Mapping[str, rules.Rule]] = {}
    _essential: ClassVar[tuple[str, ...]] = ()
    _caches: ClassVar[tuple[str, ...]] = ("_trains",)
    _trains: bool
    precision: str

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        cls._fields = {**_SEEN, **getattr(cls, "_rules", {}), **cls._fitted}

    def _missing_fields(self) -> list[str]:
        fitted = any(name in vars(self) for name in self._essential[:1])
        return [
            name for name in (*self._rules, *self._essential * fitted) if name not in vars(self)
        ]

    def _check_whole(self) -> None:
        if any(
            name in vars(self) and not len(vars(self)[name]) for name in ("classes_", "networks_")
        ):
            raise ValueError("The model has no classes, or no networks.")

    def _keep(self, parameters: dict[str, Any]) -> None:
        """Store a constructor's `locals()`."""
        self.__dict__.update((name, value) for name, value in parameters.items() if name != "self")

    def _check_parameters(self) -> None:
        rules.check(type(self).__name__, self._rules, vars(self))

    def _transact(self, work: Callable[..., None], *arguments: Any) -> None:
        """Run `work(self, *arguments)`. If it raises, put every attribute back.

        After Ctrl-C they stay, once `work` has set `_trains` to say that they make a model.
        """
        # A shallow copy of the estimator, or `network_.train`, reaches the same training state.
        network = self.__dict__.get("network_")
        with Exclusive(self), Exclusive(network.state) if network is not None else nullcontext():
            before = vars(self).copy()
            try:
                (with_callbacks(work) if self._has_callbacks() else work)(self, *arguments)
            except BaseException as error:
                if isinstance(error, Exception) or "_trains" not in vars(self):
                    self.__dict__ = before
                raise
            finally:
                self.__dict__.pop("_trains", None)

    def _has_callbacks(self) -> bool:
        # scikit-learn's protocol has no way to ask, and its contexts cost more than a small epoch.
        return "_skl_callbacks" in vars(self)

    def _table(self, X: Any, *, reset: bool = False) -> Any:
        """X as `arrays.as_table` gives it, with its width and names checked or recorded.

        A well-formed array takes a short path, and is not copied. The engine checks its values.
        """
        state = self.__dict__
        if isinstance(X, np.ndarray) and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
            if type(X) is not np.ndarray or X.dtype not in READABLE_DTYPES or not X.flags.aligned:
                X = as_numbers(X, "X")
            if reset:
                state.pop("feature_names_in_", None)
                self.n_features_in_ = X.shape[1]
            elif X.shape[1] != state.get("n_features_in_") or "feature_names_in_" in state:
                validate_data(self, X, reset=False, skip_check_array=True)
            return X
        if is_sparse(X):
            X = as_csr(X, "X")
        X = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=(FLOAT64, FLOAT32))
        return X if is_sparse(X) else as_numbers(X, "X")


def check_validation_arguments(X_val: Any, y_val: Any, sample_weight_val: Any) -> None:
    if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
        raise ValueError("X_val and y_val go together, and sample_weight_val needs both.")


def check_lengths(table: Any, y: Any, name: str) -> None:
    if y.shape[0] != table.shape[0]:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {name} has "
            f"{y.shape[0]}, but there are {table.shape[0]} rows."
        )
