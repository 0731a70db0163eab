"""What this installation runs on."""

import bpfast
from bpfast import engine
from bpfast.threads import allowed_threads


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
    print(f"bpfast {bpfast.__version__}")
    print(f"instruction set: {engine.target()}")
    print(f"built for: {', '.join(engine.built_targets())}")
    print(f"threads: {allowed_threads(None)}")
