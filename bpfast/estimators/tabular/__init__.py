"""Estimators that take a raw table."""

from bpfast.codec.migrations import provide_retired_modules

provide_retired_modules()
