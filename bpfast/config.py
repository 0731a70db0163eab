"""What this installation runs on."""

from bpfast import engine
from bpfast.threads import allowed_threads
from bpfast.version import VERSION


def show_config() -> None:
    """Print the version, the instruction set in use, those built, and the thread count.

    Examples
    --------
    >>> import bpfast
    >>> bpfast.show_config()  # doctest: +ELLIPSIS
    bpfast ...
    instruction set: ...
    built for: baseline...
    threads: ...
    """
    print(f"bpfast {VERSION}")
    print(f"instruction set: {engine.target()}")
    print(f"built for: {', '.join(engine.built_targets())}")
    print(f"threads: {allowed_threads(None)}")
