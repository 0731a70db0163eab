"""A progress bar for the fit loop."""

from collections.abc import Iterator
from contextlib import contextmanager

from bpfast.training.loop import Fit, Watcher


@contextmanager
def progress_bar(epochs: int, title: str | None = None) -> Iterator[Watcher]:
    """A watcher that shows the epochs and the latest loss."""
    from tqdm.auto import tqdm

    with tqdm(total=epochs, desc=title, unit="epoch") as bar:

        def show(fit: Fit) -> None:
            bar.set_postfix_str(f"loss={fit.history.final_loss:.6g}", refresh=False)
            bar.update()

        yield show
