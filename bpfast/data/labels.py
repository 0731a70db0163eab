"""Class labels of any type, to and from a network's outputs."""

from collections.abc import Mapping
from itertools import repeat
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import type_of_target, unique_labels

from bpfast import rules
from bpfast.data.arrays import Array, as_table, is_missing, is_sparse, plain_vector

CLASS_WEIGHT = (
    rules.NONE
    | rules.one_of("balanced")
    | rules.Rule(
        "a dict of numbers that are not negative",
        lambda v: isinstance(v, Mapping) and all(map(rules.NON_NEGATIVE.accepts, v.values())),
    )
)


def as_y(
    y: Any, owner: object, name: str = "y", *, numeric: bool = False, flatten: bool = True
) -> Any:
    """`y` as a vector, or as a table of several columns. Floats still need a check for NaN.

    `owner` is the estimator, or its name.
    """
    if y is None:
        owner = owner if isinstance(owner, str) else type(owner).__name__
        raise ValueError(f"{owner} requires {name} to be passed, but the target {name} is None.")
    array = y if type(y) is np.ndarray else plain_vector(y)
    if (
        array is not None
        and array.dtype.kind in "biufU"
        and array.size
        and (array.ndim == 1 or (array.ndim == 2 and array.shape[1] > 1))
    ):
        return array
    if np.ma.is_masked(y):
        raise ValueError(f"{name} has masked values. Drop their rows first.")
    if is_sparse(y):
        y = as_table(y, name)
    elif not numeric and getattr(getattr(y, "dtype", None), "kind", "O") in "OT":
        labels = np.asarray(y, dtype=object)
        if not _are_texts(labels):
            _refuse_missing(labels, name)
        elif not isinstance(y, list | tuple):  # of which NumPy makes an array of fixed width
            return labels
    given, y = y, check_array(y, accept_sparse="csr", ensure_2d=False, dtype=None, input_name=name)
    if not numeric and y.dtype.kind == "f" and hasattr(given, "to_numpy"):
        # check_array makes floats of pandas' nullable booleans and integers.
        cells = np.asarray(given.astype(object) if hasattr(given, "astype") else y)
        y = cells if isinstance(cells.flat[0], int) else y
    if not numeric and y.dtype.kind == "O" and all(isinstance(label, Real) for label in y.flat):
        y = np.array(y.tolist())
    if flatten and y.ndim == 2 and y.shape[1] == 1:
        y = column_or_1d(y.toarray() if is_sparse(y) else y, warn=True)
    return y


def _are_texts(y: Array) -> bool:
    """Whether this is a vector of Python's strings, which hash far faster than NumPy sorts them."""
    return y.dtype.kind == "O" and y.ndim == 1 and set(map(type, y.tolist())) == {str}


def _refuse_missing(labels: Array, name: str) -> None:
    # NumPy would turn a NaN among strings into the label "nan".
    for label in labels.flat:
        if is_missing(label):
            raise ValueError(f"Input {name} contains NaN or another missing label: {label!r}.")


def find_classes(y: Any) -> Array:
    """The sorted labels of a result of `as_y`. Those of an indicator matrix are its columns."""
    if y.ndim == 1 and y.dtype.kind in "biuU":
        return np.unique(y)
    if isinstance(y, np.ndarray) and _are_texts(y):
        return np.array(sorted(set(y.tolist())))
    if y.ndim == 1 and y.dtype.kind == "f":
        check_array(y, ensure_2d=False, input_name="y")
    kind = type_of_target(y, input_name="y", raise_unknown=True)
    if kind == "multiclass-multioutput":
        raise ValueError(
            "Multioutput target data is not supported: with several columns, y must hold only "
            "0 and 1."
        )
    if kind.startswith("continuous"):
        raise ValueError(f"Unknown label type: {kind}. For such targets, use a regressor.")
    return unique_labels(y)


class Labels(NamedTuple):
    """Labels as the column of each one's class, or as an indicator matrix."""

    values: Any
    class_count: int

    @classmethod
    def encode(cls, y: Any, classes: Array, multilabel: bool, name: str = "y") -> "Labels":
        if multilabel != (y.ndim == 2) or (multilabel and y.shape[1] != len(classes)):
            wanted = f"{len(classes)} columns of 0 and 1" if multilabel else "one label a row"
            raise ValueError(f"{name} has shape {y.shape}, but this classifier takes {wanted}.")
        if multilabel:
            indicators = as_table(y, name)
            stored = indicators.data if is_sparse(indicators) else indicators
            if ((stored != 0) & (stored != 1)).any():
                raise ValueError(f"With several columns, {name} must hold only 0 and 1.")
            return cls(indicators, len(classes))
        try:
            codes, known = _places_of(y, classes)
        except TypeError:
            known = np.zeros(len(y), bool)
        if np.count_nonzero(known) < len(y):
            _refuse_missing(y[~known], name)
            raise ValueError(
                f"`{name}` has classes not in `self.classes_`: it holds {y[known.argmin()]!r}, "
                f"but the classes are {classes}."
            )
        return cls(codes.astype(np.int32), len(classes))

    def totals(self, sample_weight: Array | None) -> Array:
        """The weight of each class's rows. For indicators, of each column's zeros and its ones."""
        if self.values.ndim == 1:
            return np.bincount(self.values, sample_weight, self.class_count)
        weights = np.ones(self.values.shape[0]) if sample_weight is None else sample_weight
        ones = self.values.T @ weights
        return np.array([np.maximum(weights.sum() - ones, 0), ones])

    def class_weights(
        self, class_weight: Any, classes: Array, sample_weight: Array | None
    ) -> Array:
        """Each class's weight. For indicators, "balanced" gives two rows, as `totals` does."""
        if class_weight == "balanced":
            return balanced_weights(self.totals(sample_weight))
        return named_weights(class_weight, classes)


def _places_of(y: Array, classes: Array) -> tuple[Array, Array]:
    """Each label's place among the classes, and whether it is one of them."""
    if _are_texts(y):
        places = {label: place for place, label in enumerate(classes.tolist())}
        codes = np.fromiter(map(places.get, y.tolist(), repeat(-1)), np.intp, len(y))
        return codes, codes >= 0
    codes = classes.searchsorted(y)
    return codes, classes.take(codes, mode="clip") == y


def balanced_weights(totals: Array) -> Array:
    """Weights that even out a result of `Labels.totals`."""
    present = totals > 0
    with np.errstate(invalid="ignore"):
        even = totals.sum(axis=0) / present.sum(axis=0) / np.where(present, totals, np.inf)
    return np.nan_to_num(even)


def named_weights(class_weight: Mapping[Any, float], classes: Array) -> Array:
    """Each class's weight from a dict, or 1. A key may be a label, or spell one."""
    places = {str(label): place for place, label in enumerate(classes)}
    for labels in (classes, classes.tolist()):
        places |= {label: place for place, label in enumerate(labels)}
    found = {places.get(key, places.get(str(key))): value for key, value in class_weight.items()}
    # A part of the rows may lack a class. A key that stands in for another class is a mistake.
    if found.pop(None, None) is not None and len(found) < len(classes):
        unknown = [key for key in class_weight if key not in places and str(key) not in places]
        raise ValueError(f"class_weight has the keys {unknown}, but the classes are {classes}.")
    return np.array([found.get(place, 1) for place in range(len(classes))], float)


def single_labels(y: Any, owner: object) -> tuple[Array, Array]:
    """The classes, of which there must be two or more, and each row's place among them."""
    y = as_y(y, owner)
    if y.ndim != 1:
        raise ValueError(
            f"y should be a 1d array, with one label a row, but its shape is {y.shape}."
        )
    classes = find_classes(y)
    if len(classes) < 2:
        raise ValueError(f"y must hold at least 2 classes, but it has 1 class: {classes[0]!r}.")
    return classes, Labels.encode(y, classes, False).values


def decide(outputs: Array, multilabel: bool) -> Array:
    """From probabilities to what `Labels.values` holds."""
    if multilabel:
        return (outputs > 0.5).astype(int)
    return outputs.argmax(axis=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0.5).view(np.int8)
