"""An export can stand in for the file that its model came from."""

import copy
import warnings
import zipfile

import flatbuffers
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as fb
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import qjax
from tests.formats.tflite.files import File, assert_all_equal, constant, litert, tensor

rng = np.random.default_rng(0)
X = np.float32(rng.normal(size=(8, 4)))


def stored(path):
    return fb.ModelT.InitFromPackedBuf(path.read_bytes(), 0)


def store(model, path):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())


def opened(path):
    return Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)


def edges(path):
    interpreter = opened(path)
    sides = interpreter.get_input_details(), interpreter.get_output_details()
    return [[(edge["name"], edge["dtype"].__name__) for edge in side] for side in sides]


def lowered(model, data=X, **fields):
    return qjax.lower(qjax.quantize(model, qjax.Recipe(target="litert", ranges="minmax", **fields), data))


def dense_file(path):
    file = File(x := tensor((1, 4)).replace(name="serving_default_image:0"))
    y = file(
        "FULLY_CONNECTED", x, constant(np.eye(4), "float32"), None, out=tensor((1, 4)).replace(name="call:0")
    )
    return file.save(path, [y, x, y])


def test_names_signature_metadata_and_attached_files_survive(tmp_path):
    model = stored(source := dense_file(tmp_path / "source.tflite"))
    (main,), (signature,) = model.subgraphs, model.signatureDefs
    model.description, main.name, signature.signatureKey = "by hand", "net", "classify"
    signature.inputs[0].name = "image"
    signature.outputs = [fb.TensorMapT(*pair) for pair in zip(("z", "echo", "a"), main.outputs, strict=True)]
    for name in ("TFLITE_METADATA", "min_runtime_version", "OfflineMemoryAllocation", "own", "unnamed"):
        model.buffers.append(fb.BufferT(np.frombuffer(b"\xff" + name.encode(), np.uint8)))
        model.metadata = [*(model.metadata or ()), fb.MetadataT(name, len(model.buffers) - 1)]
    model.metadataBuffer = [model.metadata.pop().buffer]
    store(model, source)
    with zipfile.ZipFile(source, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")

    integer = lowered(qjax.load(source))
    assert (integer.inputs, integer.outputs[0]) == (("serving_default_image:0",), "call:0")
    qjax.save(integer, tmp_path / "own.safetensors")
    qjax.save(qjax.load(tmp_path / "own.safetensors"), first := tmp_path / "first.tflite")
    qjax.save(qjax.load(first), second := tmp_path / "second.tflite")
    for path in (first, second):
        assert edges(path) == edges(source)
        assert opened(path).get_signature_list() == opened(source).get_signature_list()
        results = opened(path).get_signature_runner("classify")(image=X)
        assert_all_equal(integer.outputs, integer(X), [results[key] for key in ("z", "echo", "a")])
        new = stored(path)
        assert (new.description, new.subgraphs[0].name) == (b"by hand", b"net")
        buffers = {entry.name: bytes(new.buffers[entry.buffer].data) for entry in new.metadata}
        assert buffers == {name: b"\xff" + name for name in (b"TFLITE_METADATA", b"own")}
        assert [bytes(new.buffers[index].data) for index in new.metadataBuffer] == [b"\xffunnamed"]
        with zipfile.ZipFile(path) as archive:
            assert archive.read("labels.txt") == b"cat\ndog"
            # Readers in C take the directory's offset as it is stored.
            assert int.from_bytes(path.read_bytes()[-6:-2], "little") == archive.start_dir


@pytest.mark.long
def test_an_onnx_source_s_names_and_types_survive(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17], metadata_props: ["author": "me"]>
        g (int64[n] ids, float16[n, 4] x, bool[n, 4] keep, uint8[n] flag)
        => (float16[n, 4] y, int64[n] best, uint8[n] flag)
        <float16[3, 4] table = {0, 15360, 16384, 48128, 15360, 0, 0, 16384, 48128, 48128, 15360, 0}>
        { row = Gather(table, ids)  y = Where(keep, x, row)  best = ArgMax<axis=1, keepdims=0>(y) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "source.onnx")
    feed = {"ids": rng.integers(0, 3, 8), "x": np.float16(X), "keep": X > 0, "flag": np.ones(8, np.uint8)}
    outputs = [("y", "float16"), ("best", "int64"), ("flag", "uint8")]
    integer = lowered(qjax.load(tmp_path / "source.onnx"), feed)
    qjax.save(integer, path := tmp_path / "new.tflite")
    assert stored(path).metadata is None
    assert edges(path) == [[(name, x.dtype.name) for name, x in feed.items()], outputs]
    results, again = opened(path).get_signature_runner()(**feed), qjax.load(path)
    assert again.float_ops == ()
    for (name, dtype), ours, read in zip(outputs, integer(feed), again(feed), strict=True):
        np.testing.assert_array_equal(results[name], np.asarray(ours).astype(dtype), strict=True)
        np.testing.assert_array_equal(read, ours)


def test_codes_at_the_source_s_edges_stay_codes_of_that_type(tmp_path):
    file = File(x := tensor((1, 4), "uint8", 0.02, 120))
    file("ADD", x, x, out=tensor((1, 4), "uint8", 0.04, 120))
    source, path = file.save(tmp_path / "source.tflite"), tmp_path / "new.tflite"
    codes, model = np.arange(256, dtype=np.uint8).reshape(-1, 4), qjax.load(source, as_float=True)
    for integer in (qjax.load(source), lowered(model, activations="int5")):
        qjax.save(integer, path)
        assert edges(path) == edges(source)
        (given,), (result,) = opened(path).get_input_details(), opened(path).get_output_details()

        def real(codes, edge):
            return (np.float32(codes) - edge["quantization"][1]) * np.float32(edge["quantization"][0])

        np.testing.assert_array_equal(real(litert(path, codes)[0], result), integer(real(codes, given)))
        assert qjax.verify(path, X, integer).mismatches == 0
    qjax.save(integer, path, edges="float")
    assert {dtype for side in edges(path) for _, dtype in side} == {"float32"}
    with pytest.warns(qjax.QjaxWarning, match="is uint8, which does not fit.*int16"):
        qjax.save(lowered(model, activations="int16"), path)


def test_one_of_several_signatures_is_read(tmp_path):
    model = stored(path := dense_file(tmp_path / "model.tflite"))
    model.subgraphs.append(copy.deepcopy(model.subgraphs[0]))
    model.signatureDefs.insert(0, copy.deepcopy(model.signatureDefs[0]))
    model.signatureDefs[0].signatureKey, model.signatureDefs[0].subgraphIndex = "rectify", 1
    model.subgraphs[1].operators[0].builtinOptions.fusedActivationFunction = 1
    store(model, path)
    with pytest.warns(qjax.QjaxWarning, match="other signatures: 'rectify'.*signature="):
        np.testing.assert_array_equal(qjax.load(path)(X)[0], X)
    with warnings.catch_warnings(action="error"):
        chosen = qjax.load(path, signature="rectify")
    np.testing.assert_array_equal(chosen(X)[0], X.clip(0))
    assert chosen.graph.interface.signature == "rectify"
    with pytest.raises(qjax.QjaxError, match="Did you mean 'rectify'"):
        qjax.load(path, signature="rectfy")
