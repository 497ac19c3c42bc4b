"""What MediaPipe's files have beside plain layers: sparse float16 weights, and a custom operator."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb
from ai_edge_litert.interpreter import Interpreter

import qjax
from qjax.targets.litert.file.interpreter import invoke
from tests.formats.tflite.files import File, constant, edited, litert, tensor

rng = np.random.default_rng(0)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 2, 3)])
def test_sparse_float16_weights_in_blocks(order, tmp_path):
    mask = np.reshape([1, 0, 0, 1, 0, 0, 0, 0, 0, 1, 0, 1], (3, 4, 1, 1))
    blocks = np.float16(rng.normal(size=(3, 4, 2, 3)) * mask).transpose(order)
    kept = blocks.any((2, 3))
    file, stored = File(x := tensor((2, 12))), constant(blocks[kept], "float16")
    weight = file("DEQUANTIZE", file("DENSIFY", stored, out=tensor((6, 12), "float16")), out=tensor((6, 12)))
    file("FULLY_CONNECTED", x, weight, None)

    def sparsify(model):
        (own,) = (each for each in model.subgraphs[0].tensors if each.name.decode() == stored.name)
        levels = [fb.DimensionMetadataT(denseSize=size) for size in blocks.shape]
        segments, indices = (
            fb.Uint16VectorT([0, *kept.sum(1).cumsum()]),
            fb.Uint8VectorT([*kept.nonzero()[1]]),
        )
        levels[1] = fb.DimensionMetadataT(1, 0, 2, segments, 3, indices)
        own.shape, own.sparsity = [6, 12], fb.SparsityParametersT(list(order), [0, 1], levels)

    path, given = edited(file.save(tmp_path / "m.tflite"), sparsify), np.eye(12, dtype="float32")[:2] + 1
    np.testing.assert_allclose(qjax.load(path)(given), litert(path, given)[0], atol=1e-5)


@pytest.mark.parametrize(("padding", "window", "size"), [(1, (4, 3), (8, 18)), (2, (3, 3), (9, 18))])
def test_transposed_convolution_with_bias(padding, window, size, tmp_path):
    file = File(x := tensor((1, 4, 6, 2)))
    weight, bias = (constant(rng.normal(size=shape), "float32") for shape in ((3, *window, 2), 3))
    options = struct.pack("<3i", padding, 3, 2)
    file("Convolution2DTransposeBias", x, weight, bias, out=tensor((1, *size, 3)), custom=options)
    path, given = file.save(tmp_path / "m.tflite"), np.float32(rng.normal(size=x.shape))
    # Of LiteRT's kernels, only XNNPACK's know this operator.
    np.testing.assert_allclose(qjax.load(path)(given), invoke(Interpreter(str(path)), [given])[0], atol=1e-5)
