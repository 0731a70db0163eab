"""ONNX Runtime and OpenVINO, each running an exported network in float32."""

import os
import sys
from collections.abc import Callable

import numpy as np
from joblib import cpu_count

Predict = Callable[[], np.ndarray]


def onnx_runtime(graph: bytes, X: np.ndarray) -> Predict:
    # A benchmark should send nothing anywhere.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = cpu_count()
    session, inputs = onnxruntime.InferenceSession(graph, settings), {"X": X}
    return lambda: session.run(["Y"], inputs)[0]


def openvino(graph: bytes, X: np.ndarray) -> Predict:
    """In latency mode, compiled for this many rows, with no copy of them or of the result."""
    # Where this package cannot be imported, OpenVINO sends nothing either.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    model = core.read_model(graph)
    model.reshape(list(X.shape))
    # Left alone, it would compute in bfloat16 where the processor can.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(X, share_inputs=True, share_outputs=True)[0]


RUNTIMES = {"onnxruntime": onnx_runtime, "openvino": openvino}
