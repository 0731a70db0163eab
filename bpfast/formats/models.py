"""What an exporter reads of a model."""

from typing import Any

from bpfast.codec.records import snapshot
from bpfast.network import Network


def still_network(model: Any, caller: str) -> tuple[Any, Network]:
    """A snapshot of a model that holds one network, and that network."""
    if not (isinstance(model, Network) or hasattr(model, "fitted_network")):
        raise ValueError(
            f"{caller} takes a Network, an MLP estimator or an autoencoder, but model is a "
            f"{type(model).__module__}.{type(model).__name__}."
        )
    model = snapshot(model, ("state",))
    return model, model if isinstance(model, Network) else model.fitted_network()
