"""Training on Dask arrays, with the rows left on their workers."""

from bpfast.distributed.fitting import fit

__all__ = ["fit"]
