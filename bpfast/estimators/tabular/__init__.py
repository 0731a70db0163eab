"""Estimators that take a raw table."""
