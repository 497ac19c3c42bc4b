"""Float files: each operator against LiteRT, the MLPerf Tiny models, and bad files."""

import numpy as np
import pytest

import qjax
from qjax.importers.tflite import detection, recurrent
from qjax.importers.tflite.reader import CONVERTERS
from qjax.pipeline import prepare
from qjax.targets.litert.file.flatbuffer import parse, schema
from qjax.targets.litert.file.serialize import pack, tensors_of
from qjax.targets.litert.operators import FUNCTIONS, REDUCTIONS
from tests.formats.tflite.files import File, constant, edited, litert, tensor

SHAPE = (1, 4, 6, 4)
rng = np.random.default_rng(0)


def weight(*shape):
    return constant(rng.normal(size=shape), "float32")


def assert_close(names, ours, theirs):
    for name, our, their in zip(names, ours if isinstance(ours, tuple) else (ours,), theirs, strict=True):
        assert our.shape == their.shape, name
        their = their.astype(np.float64)
        assert np.abs(np.asarray(our) - their).max() <= 1e-4 * np.abs(their).max(), name


def layers(f, x, y):
    strides = {"strideH": 2, "strideW": 1}
    f("CONV_2D", x, weight(3, 3, 2, 4), weight(3), fusedActivationFunction=3, **strides)
    f("CONV_2D", x, weight(2, 2, 2, 2), weight(2), padding=1, dilationWFactor=2, **strides)
    f("DEPTHWISE_CONV_2D", x, weight(1, 3, 3, 8), weight(8), depthMultiplier=2, **strides)
    f("TRANSPOSE_CONV", [1, 8, 6, 2], weight(2, 3, 4, 4), x, weight(2), **strides)
    f("TRANSPOSE_CONV", [1, 10, 8, 2], weight(2, 3, 3, 4), x, padding=1, **strides)
    f("FULLY_CONNECTED", x, f("DEQUANTIZE", constant(rng.normal(size=(3, 8)), "float16")), None)
    codes = tensor((3, 4), "int8", [0.1, 0.2, 0.3], data=rng.integers(-127, 127, 12))
    f("FULLY_CONNECTED", x, f("DEQUANTIZE", codes), weight(3), keepNumDims=True, fusedActivationFunction=2)
    f("BATCH_MATMUL", x, y, adjY=True)
    f("BATCH_MATMUL", x, weight(6, 2), adjX=True)
    for code in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        f(code, x, filterHeight=3, filterWidth=2, **strides)
    for code in REDUCTIONS:
        f(code, x, [1, -1], keepDims=code == "SUM")
    for code in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        for flags in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
            f(code, x, [7, 4], **flags)
    f("SOFTMAX", x, beta=0.5)
    # The reference kernel, unlike the default one, misses a window's last channel unless that is clipped.
    f("LOCAL_RESPONSE_NORMALIZATION", x, radius=4, bias=1.5, alpha=0.3, beta=0.75)
    for code in ("LOG_SOFTMAX", "L2_NORMALIZATION"):
        f(code, x)
    f("CUMSUM", x, 2)
    f("DYNAMIC_UPDATE_SLICE", x, weight(1, 1, 2, 4), [0, 2, 9, 0])


def arithmetic(f, x, y):
    for code in sorted(FUNCTIONS.keys() - {"LOGICAL_NOT"}):
        f(code, y if code in ("LOG", "SQRT", "RSQRT") else x)
    f("LEAKY_RELU", x, alpha=0.2)
    f("GELU", x), f("GELU", x, approximate=True)
    for code in (
        "ADD",
        "SUB",
        "MUL",
        "DIV",
        "MAXIMUM",
        "MINIMUM",
        "SQUARED_DIFFERENCE",
        "FLOOR_DIV",
        "FLOOR_MOD",
    ):
        f(code, x, y)
    f("POW", y, x), f("PRELU", x, weight(1, 1, 4)), f("ADD_N", x, y, x)
    comparisons = ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "EQUAL", "NOT_EQUAL")
    masks = [f(code, x, y, out=tensor(dtype="bool")) for code in comparisons]
    f("SELECT", f("LOGICAL_OR", masks[0], masks[4], out=tensor(dtype="bool")), x, y)
    f("SELECT_V2", f("LOGICAL_AND", masks[1], masks[5], out=tensor(dtype="bool")), x, weight(4))
    f("CAST", f("LOGICAL_NOT", masks[2], out=tensor(dtype="bool")))
    for code in ("ARG_MAX", "ARG_MIN"):
        f(code, x, 2, out=tensor(dtype="int64"), outputType=4)
    f("TOPK_V2", x, 2, out=[tensor(), tensor(dtype="int32")])


def movement(f, x, y):
    widths = [[0, 0], [1, 2], [0, 1], [0, 0]]
    f("PAD", x, widths), f("PADV2", x, widths, weight()), f("MIRROR_PAD", x, widths, mode=1)
    f("RESHAPE", x, newShape=[1, -1, 8]), f("SQUEEZE", f("EXPAND_DIMS", x, -2), squeezeDims=[3])
    f("TRANSPOSE", x, [0, 3, 1, 2]), f("REVERSE_V2", x, [2]), f("TILE", x, [1, 2, 1, 3])
    f("CONCATENATION", x, y, axis=-2), f("PACK", x, y, valuesCount=2, axis=2)
    f("UNPACK", x, out=[tensor() for _ in range(4)], num=4, axis=-1)
    f("SPLIT", 2, x, out=[tensor(), tensor()], numSplits=2)
    f("SPLIT_V", x, [1, -1], 3, out=[tensor(), tensor()], numSplits=2)
    f("SLICE", x, [0, 1, 2, 0], [1, 2, -1, 3])
    f("STRIDED_SLICE", x, [0, -1, 5, 0], [0, 0, 0, 3], [1, 1, -2, 1], endMask=5, shrinkAxisMask=2)
    f("STRIDED_SLICE", x, [0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2)
    f("GATHER_ND", x, [[[0, 3, 5], [0, 1, 2]]])
    f("GATHER", x, [[3, 0]], axis=2), f("BROADCAST_TO", x, [2, 1, 4, 6, 4]), f("ZEROS_LIKE", x)
    f("ADD", x, f("EMBEDDING_LOOKUP", [2, 0, 1, 1, 2, 0], weight(3, 4)))
    f("DEPTH_TO_SPACE", x, blockSize=2), f("SPACE_TO_DEPTH", x, blockSize=2)
    f(
        "BATCH_TO_SPACE_ND",
        f("NEG", f("SPACE_TO_BATCH_ND", x, [2, 3], [[1, 1], [0, 3]])),
        [2, 3],
        [[0, 2], [1, 0]],
    )
    f("SPACE_TO_BATCH_ND", x, [2, 2], [[0, 0], [1, 1]])


def shapes(f, x, y):
    def whole(code, *inputs, **options):
        return f(code, *inputs, out=tensor(dtype="int32"), **options)

    shape = whole("SHAPE", x, outType=2)
    batch = whole("STRIDED_SLICE", shape, [0], [1], [1], shrinkAxisMask=1)
    rest = whole("REDUCE_PROD", whole("SLICE", shape, [1], [3]), [0])
    halves = whole("PACK", whole("MUL", batch, 2), whole("FLOOR_DIV", rest, 2), valuesCount=2)
    f("ADD", f("RESHAPE", y, halves), f("FILL", halves, weight()))
    f("CAST", whole("RANGE", whole("RANK", x), whole("ADD", whole("MAXIMUM", batch, 2), 5), 1))


FAMILIES = (layers, arithmetic, movement, shapes)


def build(family):
    x, y = (tensor(SHAPE, free=(0,) if family is shapes else ()) for _ in range(2))
    family(file := File(x, y), x, y)
    return file


@pytest.mark.parametrize("family", FAMILIES)
def test_operators_match_litert(family, tmp_path):
    path = build(family).save(tmp_path / "model.tflite")
    shape = (3 if family is shapes else 1, *SHAPE[1:])
    x, y = np.float32(rng.normal(0, 3, shape)), np.float32(rng.uniform(0.5, 3, shape))
    model = qjax.load(path)
    assert_close(model.outputs, model(x, y), litert(path, x, y))


def test_every_supported_operator_has_a_case():
    tested = {operator.code for family in FAMILIES for operator in build(family).operators}
    of_quantized_files = {"QUANTIZE", "LOOKUP"}
    with_own_tests = {"Convolution2DTransposeBias", *recurrent.CONVERTERS, *detection.CONVERTERS}
    assert CONVERTERS.keys() - tested == of_quantized_files | with_own_tests


def test_norms_softmaxes_and_masks_are_recognised(tmp_path):
    f = File(x := tensor((1, 4, 8)), mask := tensor((1, 1, 4)))
    one, epsilon, sentinel = (constant(value, "float32") for value in (1, 1e-5, -1e9))
    mean = f("MEAN", x, [-1], keepDims=True)
    variance = f("MEAN", f("SQUARED_DIFFERENCE", x, mean), [-1], keepDims=True)
    normalized = f("MUL", f("SUB", x, mean), f("RSQRT", f("ADD", variance, epsilon)))
    y = f("ADD", f("MUL", normalized, weight(8)), weight(8))
    scores = f("ADD", f("BATCH_MATMUL", y, y, adjY=True), f("MUL", f("SUB", one, mask), sentinel))
    powers = f("EXP", f("SUB", scores, f("REDUCE_MAX", scores, [-1], keepDims=True)))
    f("DIV", powers, f("SUM", powers, [-1], keepDims=True))
    model = qjax.load(path := f.save(tmp_path / "m.tflite"))
    nodes = {node.op.kind: node for node in model.graph.nodes}
    assert "layer_norm" in nodes and "mean" not in nodes and len(nodes["softmax"].inputs) == 2
    inputs = np.float32(rng.normal(size=x.shape)), np.float32([[[1, 0, 1, 1]]])
    assert_close(model.outputs, model(*inputs), litert(path, *inputs))


def test_the_layer_norm_of_keras_is_recognised(tmp_path):
    f = File(x := tensor((1, 4, 8)))
    mean = f("MEAN", x, [-1], keepDims=True)
    variance = f("MEAN", f("SQUARED_DIFFERENCE", x, mean), [-1], keepDims=True)
    scale = f("MUL", f("RSQRT", f("ADD", variance, constant(1e-3, "float32"))), weight(8))
    f("ADD", f("MUL", x, scale), f("SUB", weight(8), f("MUL", mean, scale)))
    model, given = qjax.load(path := f.save(tmp_path / "m.tflite")), np.float32(rng.normal(size=x.shape))
    assert [node.op.kind for node in model.graph.nodes] == ["layer_norm"]
    assert_close(model.outputs, model(given), litert(path, given))


def test_a_cache_with_free_axes_and_pins(tmp_path):
    new, cache = tensor((1, 2, 3), free=(0,)), tensor((2, 1, 1, 3), free=(1, 2))
    f = File(new, cache, at := tensor((4,), "int32"))
    f("DYNAMIC_UPDATE_SLICE", cache, f("EXPAND_DIMS", new, 0), at)
    model = qjax.load(path := f.save(tmp_path / "m.tflite"))
    assert [spec.batch_axis for spec in model.graph.inputs] == [0, 1, None]
    given = [np.float32(rng.normal(size=shape)) for shape in ((3, 2, 3), (2, 3, 5, 3))]
    expected = litert(path, *given, position := np.int32([1, 0, 2, 0]))
    assert_close(model.outputs, model(*given, position), expected)
    model = qjax.load(path, shapes={cache.name: (2, 3, 5, 3)}, constants={at.name: position})
    assert [*model.graph.input_shapes.values()] == [(3, 2, 3), (2, 3, 5, 3)]
    assert_close(model.outputs, model(*given), expected)


def test_a_batch_of_one_is_freed(tmp_path):
    file = File(x := tensor(SHAPE))
    file("RESHAPE", x, [1, 96])
    model, batch = qjax.load(file.save(tmp_path / "m.tflite")), np.float32(rng.normal(size=(3, *SHAPE[1:])))
    assert model.graph.inputs[0].shape[0] is None
    np.testing.assert_array_equal(model(batch), batch.reshape(3, 96))


@pytest.mark.long
@pytest.mark.parametrize("name", ["pretrainedResnet", "kws_ref_model_float32", "vww_96_float", "ad01_fp32"])
def test_mlperf_tiny_matches_litert(name, shared_data, tmp_path):
    path = shared_data / "mlperf-tiny" / f"{name}.tflite"
    model, subgraph = qjax.load(path), parse(path)
    assert model.inputs == ("input_1",) and model.outputs == ("Identity",)
    assert max(len(node.name) for node in model.graph.nodes) < 16
    assert prepare(model, qjax.Recipe(target="litert")).plan.float_ops == {}
    # LiteRT runs int8 weights in hybrid kernels, which round the activations too.
    for stored in (stored for stored in tensors_of(subgraph) if stored.scale is not None):
        stored.data, stored.dtype, stored.scale = stored.real_values(), "float32", None
    (dequantized := tmp_path / "float.tflite").write_bytes(pack(subgraph))
    x = np.float32(rng.random((2, *model.graph.inputs[0].shape[1:])))
    assert_close(model.outputs, model(x), litert(dequantized, x))


def test_unsupported_operators_are_listed_together(tmp_path):
    file = File(x := tensor(SHAPE))
    names = [file(code, x).name for code in ("UNIQUE", "RFFT2D", "UNIQUE")]
    file("Mystery", tensor((1,), "string"), custom=b"?")

    def add_body(model):
        model.operatorCodes.append(schema().OperatorCodeT(customCode="Inner", builtinCode=32))
        model.subgraphs.append(schema().SubGraphT(name="body", operators=[schema().OperatorT(3)]))

    with pytest.raises(qjax.QjaxError, match=r"(?s)Mystery: .*Inner: in the subgraph 'body'") as error:
        qjax.load(edited(file.save(tmp_path / "m.tflite"), add_body))
    assert f"UNIQUE: '{names[0]}', '{names[2]}'\n  RFFT2D: '{names[1]}'" in str(error.value)


def test_an_operand_that_depends_on_data_is_named(tmp_path):
    file = File(x := tensor(SHAPE), axes := tensor([4], "int32"))
    file("TRANSPOSE", x, axes)
    with pytest.raises(qjax.QjaxError, match=rf"m\.tflite: operator 0 \(TRANSPOSE.*'{axes.name}' depends"):
        qjax.load(file.save(tmp_path / "m.tflite"))


def test_damaged_files_load_or_get_a_clear_error(tmp_path):
    file = File(x := tensor(SHAPE))
    file("FULLY_CONNECTED", x, weight(3, 4), weight(3))
    path = file.save(tmp_path / "m.tflite")
    content = path.read_bytes()
    for damaged, message in (
        (content[:200], "truncated"),
        (content[:-40], "truncated"),
        (b"<html>", "not a TFLite"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(qjax.QjaxError, match=message):
            qjax.load(path)
    refused = 0
    for place in range(8, len(content), 7):
        path.write_bytes(content[:place] + b"\xf0" + content[place + 1 :])
        try:
            qjax.load(path)
        except qjax.QjaxError:
            refused += 1
    assert refused > 20
