"""What all of bpfast's estimators share."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.utils.validation import validate_data

from bpfast import parameters as rules
from bpfast.arrays import FLOAT32, FLOAT64, as_csr, as_numbers, is_sparse
from bpfast.engine.source import READABLE_DTYPES
from bpfast.threads import Exclusive


class Estimator(CallbackSupportMixin, BaseEstimator):
    """Checks parameters against `_rules`, and makes a failed fit leave no trace."""

    _rules: ClassVar[Mapping[str, rules.Rule]]
    precision: str

    def _check_parameters(self) -> None:
        rules.check(type(self).__name__, self._rules, vars(self))

    def _transact(self, work: Callable[..., None], *arguments: Any) -> None:
        """Run `work(self, *arguments)`. If it raises an error, put every attribute back."""
        with Exclusive(self):
            before = vars(self).copy()
            try:
                (with_callbacks(work) if self._has_callbacks() else work)(self, *arguments)
            except Exception:
                self.__dict__ = before
                raise

    def _has_callbacks(self) -> bool:
        # scikit-learn's protocol has no way to ask, and its contexts cost more than a small epoch.
        return "_skl_callbacks" in vars(self)

    def _table(self, X: Any, *, reset: bool = False) -> Any:
        """X as `arrays.as_table` gives it, with its width and names checked or recorded.

        A well-formed array takes a short path, and is not copied. The engine checks its values.
        """
        state = vars(self)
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


def check_lengths(table: Any, y: Any, name: str) -> None:
    if y.shape[0] != table.shape[0]:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {name} has "
            f"{y.shape[0]}, but there are {table.shape[0]} rows."
        )
