"""The tasks of one fit. Each is a pure function, so the scheduler can run a lost one again."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self
from weakref import WeakSet

import numpy as np

from bpfast.data.arrays import Array
from bpfast.extras import require

# Results that one task adds up.
_FAN_IN = 8
# The most bytes that one task carries. Dask warns of a graph of more than 10 MB.
_MESSAGE_BYTES = 8_000_000


class Cluster:
    """Submits tasks to the current client. As a context, it frees all of their results."""

    def __init__(self) -> None:
        self._distributed = require("distributed", "dask")
        self._client = self._distributed.get_client()
        self._futures: WeakSet[Any] = WeakSet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # A traceback may keep the futures alive.
        for future in list(self._futures):
            future.release()

    def workers(self) -> list[str]:
        """Their addresses."""
        return sorted(self._client.nthreads())

    def submit(self, work: Callable[..., Any], *arguments: Any, worker: str | None = None) -> Any:
        """A future of `work(*arguments)`. It runs on `worker` for as long as that is there."""
        place = {} if worker is None else {"workers": [worker], "allow_other_workers": True}
        future = self._client.submit(work, *arguments, pure=False, **place)
        self._futures.add(future)
        return future

    def map(self, work: Callable[..., Any], *columns: Sequence[Any], **shared: Any) -> list[Any]:
        """As the built-in `map`, with `shared` passed to every call."""
        futures = self._client.map(work, *columns, pure=False, **shared)
        self._futures.update(futures)
        return futures

    def map_blocks(self, work: Callable[[Any], Any], array: Any) -> list[Any]:
        """A future of `work` on each chunk of a Dask array."""
        delayed = require("dask", "dask").delayed(work, pure=False)
        futures = self._client.compute([delayed(block) for block in array.to_delayed().ravel()])
        self._futures.update(futures)
        return futures

    def share(self, value: Any) -> Any:
        """A future of a copy of `value`."""
        # The scheduler keeps a task's arguments. A scattered value would die with its worker.
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        *earlier, last = (
            data[at : at + _MESSAGE_BYTES] for at in range(0, len(data), _MESSAGE_BYTES)
        )
        return self.submit(_unpickle, *(self.submit(bytes, part) for part in earlier), last)

    def wait(self, futures: Iterable[Any]) -> None:
        self._distributed.wait(list(futures))

    def gather(self, futures: list[Any]) -> list[Any]:
        """The results, or the first one's error that has one."""
        self.wait(futures)
        for future in futures:
            if future.status == "error":
                future.result()
        return self._client.gather(futures)

    def total(self, parts: Sequence[Any]) -> Any:
        """A future of the sum, from a tree whose shape does not depend on the workers."""
        while len(parts) > 1:
            groups = (parts[start : start + _FAN_IN] for start in range(0, len(parts), _FAN_IN))
            parts = [self.submit(_add, *group) for group in groups]
        return parts[0]


def _unpickle(*parts: bytes) -> Any:
    return pickle.loads(b"".join(parts))


def _add(first: Array, *others: Array) -> Array:
    total = np.array(first, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        for other in others:
            total += other
    return total
