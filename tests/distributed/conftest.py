import dask
import pytest
from distributed import Client, LocalCluster

from bpfast.distributed import layout, rounds


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 60}
    with (
        # By default, Dask gives up on a killed worker that takes over 15 s to start again.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "5 minutes"}),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def layouts(monkeypatch):
    """Makes small jobs count as large ones. Returns a list of the layouts that fits then get."""
    found = []

    def recorded(load):
        found.append(layout.layout_for(load))
        return found[-1]

    monkeypatch.setattr(layout, "_ROUND_WORK", 0)
    monkeypatch.setattr(layout, "_PARAMETER_WORK", 20_000)
    monkeypatch.setattr(rounds, "layout_for", recorded)
    return found
