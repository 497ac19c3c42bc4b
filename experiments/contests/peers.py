"""ONNX Runtime and LiteRT, set up as their users would, on as many threads as XLA has."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from onnxruntime import quantization

from qjax.targets.onnxruntime.session import saturates

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def onnx_runner(model: Path | bytes, inputs: Mapping[str, np.ndarray]) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Otherwise its idle threads would spin while a rival is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options)
    return partial(session.run, None, feed_for(session, inputs))


def feed_for(
    session: onnxruntime.InferenceSession, inputs: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The inputs in the types that a file declares: it may take token ids as int64."""
    wide = {value.name for value in session.get_inputs() if value.type == "tensor(int64)"}
    return {name: np.asarray(x, np.int64 if name in wide else None) for name, x in inputs.items()}


def quantize_linear(x: np.ndarray, scale: float, zero_point: int) -> Callable[[], Any]:
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        quantize (float[N] x) => (uint8[N] y) <float scale = {{{scale}}}, uint8 zero = {{{zero_point}}}>
        {{ y = QuantizeLinear(x, scale, zero) }}""")
    return onnx_runner(model.SerializeToString(), {"x": x})


def exact_weight_type() -> quantization.QuantType:
    """The fastest one whose products do not saturate on this processor."""
    return quantization.QuantType.QUInt8 if saturates() else quantization.QuantType.QInt8


def quantize_static(
    floats: Path, batches: Iterable[Mapping[str, np.ndarray]], method: str = "MinMax"
) -> Path:
    """QDQ with uint8 activations and per-channel weights."""
    file, remaining = floats.with_suffix(".int8.onnx"), iter(batches)
    quantization.quantize_static(
        floats,
        file,
        SimpleNamespace(get_next=lambda: next(remaining, None)),
        per_channel=not saturates(),  # its convolution takes one zero point for unsigned weights
        weight_type=exact_weight_type(),
        activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
    )
    return file


def quantize_dynamic(floats: Path) -> Path:
    """The runtime's fastest int8 form of a transformer."""
    file = floats.with_suffix(".int8.onnx")
    quantization.quantize_dynamic(floats, file, weight_type=exact_weight_type())
    return file


def litert_runner(file: Path, x: np.ndarray) -> Callable[[], Any]:
    """With the default delegate, XNNPACK. `x` is cast to the input's type, since values cost no time."""
    interpreter = Interpreter(str(file), num_threads=THREADS)
    detail = interpreter.get_input_details()[0]
    interpreter.resize_tensor_input(detail["index"], x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(detail["index"], x.astype(np.int32).astype(detail["dtype"]))
    return interpreter.invoke
