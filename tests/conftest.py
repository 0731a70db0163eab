import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from bpfast import engine

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("BPFAST_TEST_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=engine.usable_targets())
def target(request, monkeypatch):
    """Runs a test on each instruction set that this processor has."""
    monkeypatch.setenv("BPFAST_TARGET", request.param)
    engine.target.cache_clear()
    engine.kernels.cache_clear()
    yield request.param
    engine.target.cache_clear()
    engine.kernels.cache_clear()


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture
def random():
    return np.random.RandomState(0)
