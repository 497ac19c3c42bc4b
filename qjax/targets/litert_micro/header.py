"""A model as a C header: its `.tflite` file in an array, with the operators that it needs."""

import re
from pathlib import Path
from typing import Any

from qjax.errors import QjaxError
from qjax.readings.memory import arena_bytes
from qjax.targets.exporting import write_file
from qjax.targets.litert.file.flatbuffer import Subgraph
from qjax.targets.litert.file.serialize import pack
from qjax.targets.litert_micro import LITERT_MICRO
from qjax.targets.litert_micro.arena import subgraph_buffers
from qjax.targets.litert_micro.writer import MicroExport, checked_subgraph

# The methods of `MicroMutableOpResolver` that are not "Add" and the operator's name in camel case.
_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
}
_BYTES_PER_LINE = 16
_TEMPLATE = """\
/* A model for TFLite Micro, written by qjax. Include it in one source file. */
#ifndef {upper}_H_
#define {upper}_H_

/* The arena needs this much for tensors, and more for what the interpreter keeps of each operator. */
#define {upper}_ACTIVATION_BYTES {arena}
#define {upper}_OPERATOR_COUNT {count}

#ifdef __cplusplus
/* Give it a tflite::MicroMutableOpResolver<{upper}_OPERATOR_COUNT>. It returns whether all were added.
   0 is kTfLiteOk, which needs no header this way. */
template <typename Resolver>
bool {name}_add_operators(Resolver& resolver) {{
  return {additions};
}}

alignas(16)
#else
_Alignas(16)
#endif
static const unsigned char {name}_data[] = {{
{rows}
}};

#endif
"""


def write(model: Any, path: Path, *, edges: str | None = None) -> None:
    """The names in it start with the file's. `edges` is as for a `.tflite` file."""
    if getattr(getattr(model, "plan", None), "target", LITERT_MICRO) is not LITERT_MICRO:
        raise QjaxError(
            f"A C header is for TFLite Micro. To write {path}, quantize with target='litert-micro'."
        )
    name = re.sub(r"^(?![A-Za-z])", "model_", re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_"))
    write_file(model, path, edges, MicroExport, lambda file: _source(checked_subgraph(file), name).encode())


def _source(subgraph: Subgraph, name: str) -> str:
    content, codes = pack(subgraph), sorted({operator.code for operator in subgraph.operators})
    methods = (_METHODS.get(code, code.title().replace("_", "")) for code in codes)
    rows = (content[start : start + _BYTES_PER_LINE] for start in range(0, len(content), _BYTES_PER_LINE))
    return _TEMPLATE.format(
        name=name,
        upper=name.upper(),
        arena=arena_bytes(subgraph_buffers(subgraph)),
        count=len(codes),
        additions=" &&\n         ".join(f"resolver.Add{method}() == 0" for method in methods),
        rows="\n".join(f"  0x{row.hex(',').replace(',', ', 0x')}," for row in rows),
    )
