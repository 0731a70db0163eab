import os
import signal
from importlib.util import find_spec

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
# Matplotlib reads this as it is imported, which another library may do first.
os.environ["MPLBACKEND"] = "agg"
# A shell starts its background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.name.startswith("bpfast.formats.pytorch.") and not find_spec("torch"):
            item.add_marker(pytest.mark.skip("this example needs PyTorch"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("forks") and not hasattr(os, "fork"):
        pytest.skip("needs fork")


# In float32 and float64, avx512_bf16 runs the very modules of avx512.
@pytest.fixture(params=[name for name in engine.usable_targets() if name != "avx512_bf16"])
def target(request, monkeypatch):
    """Runs a test on each instruction set that this processor has, on memory full of NaN."""
    monkeypatch.setenv("BPFAST_TARGET", request.param)
    engine.target.cache_clear()
    engine.kernels.cache_clear()
    for name in ("float32", "float64"):
        engine.kernels(np.dtype(name)).poison_memory(True)
    yield request.param
    engine.target.cache_clear()
    engine.kernels.cache_clear()


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture
def skl2onnx():
    """skl2onnx 1.20 cannot be imported beside scikit-learn 1.10."""
    return pytest.importorskip("skl2onnx", exc_type=ImportError)


@pytest.fixture
def random():
    return np.random.RandomState(0)


@pytest.fixture(autouse=True)
def numpy_error_state():
    """Importing emlearn makes every floating-point warning an error, for all later tests too."""
    with np.errstate():
        yield
