"""Writes .tflite files operator by operator, and runs them in LiteRT."""

import itertools

import flatbuffers
import numpy as np

from qjax.targets.litert.file.flatbuffer import Operator, Subgraph, Tensor, schema
from qjax.targets.litert.file.serialize import pack
from qjax.targets.litert.session import LitertSession

_numbers = itertools.count()


def tensor(shape=(), dtype="float32", scale=None, zero_point=0, data=None, **fields):
    made = Tensor(f"t{next(_numbers)}", tuple(shape), dtype, **fields)
    made.data = None if data is None else np.asarray(data, dtype).reshape(shape)
    if scale is not None:
        made.scale = np.float32(scale).reshape(-1)
        made.zero_point = np.full(made.scale.shape, zero_point)
    return made


def constant(value, dtype="int32"):
    return tensor(np.shape(value), dtype, data=value)


class File:
    """Shapes of computed tensors are left to the runtime, and whatever nothing reads is an output."""

    def __init__(self, *inputs):
        self.inputs, self.operators = list(inputs), []

    def __call__(self, code, *inputs, out=None, **options):
        outputs = out if isinstance(out, list) else [out or tensor()]
        inputs = [x if x is None or isinstance(x, Tensor) else constant(x) for x in inputs]
        self.operators.append(Operator(code, inputs, outputs, options))
        return outputs[0]

    def save(self, path, outputs=None):
        read = {x for operator in self.operators for x in operator.inputs}
        outputs = outputs or [y for operator in self.operators for y in operator.outputs if y not in read]
        path.write_bytes(pack(Subgraph(self.inputs, self.operators, outputs)))
        return path


def edited(path, change):
    """Applies `change` to the schema's own objects, for what `File` cannot write."""
    change(model := schema().ModelT.InitFromPackedBuf(path.read_bytes(), 0))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def litert(path, *inputs):
    return LitertSession(path).run([np.asarray(x) for x in inputs])


def assert_all_equal(names, ours, theirs):
    ours = ours if isinstance(ours, tuple) else (ours,)
    for name, our, their in zip(names, ours, theirs, strict=True):
        np.testing.assert_array_equal(our, their, err_msg=name, strict=True)
