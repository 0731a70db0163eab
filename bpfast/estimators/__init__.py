"""The scikit-learn estimators: parameters, labels and input checks around a `Network`."""
