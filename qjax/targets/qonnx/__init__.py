"""QONNX, which FINN and hls4ml read: ONNX's float operators between quantizers of any width.

It is no target, since it has no integer arithmetic of its own (Pappalardo et al. 2022, arXiv 2206.07527).
"""

from qjax.graph.target import Runtime

DOMAIN = "qonnx.custom_op.general"
# The metadata entry with the nodes that the integer model computes in float too, as a JSON list.
FLOAT_NODES_KEY = "qjax.float_nodes"

QONNX = Runtime(
    "QONNX",
    ".qonnx",
    writer=f"{__name__}.writer:write",
    session=f"{__name__}.session:QonnxSession",
    extra="qonnx",
    modules=("onnx", "onnxruntime", "qonnx"),
)
