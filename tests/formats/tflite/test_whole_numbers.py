"""Operators on integers, and those that round a quotient, compute what LiteRT computes."""

import numpy as np
import pytest

import qjax
from tests.formats.tflite.files import File, assert_all_equal, constant, litert, tensor


def whole(file, code, *inputs, dtype="int32", **options):
    return file(code, *inputs, out=tensor((), dtype), **options)


def assert_exact(file, folder, *inputs):
    """In float, and in a file that is written again."""
    path, codes = file.save(folder / "m.tflite"), [operator.code for operator in file.operators]
    model, theirs = qjax.load(path), litert(path, *inputs)
    assert_all_equal(model.outputs, model(*inputs), theirs)
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(target="litert", activations=None)))
    qjax.save(integer, path)
    assert_all_equal([f"{name} of {codes}" for name in model.outputs], tuple(litert(path, *inputs)), theirs)


A = np.int32(
    [[7, -7, 9, -9, 0, 2**31 - 1, 2**31 - 2, 2**24 + 1], [1 - 2**31, -(2**30), -(2**30), 5, 1, 2, 3, -41]]
)
B = np.int32([[4, 4, -4, -4, 3, 1, 2**31 - 1, 1], [3, 7, -1, 5, -2, 2, 2, 41]])


def test_integers_keep_their_type_and_their_fused_clips(tmp_path):
    f = File(a := tensor(A.shape, "int32"), b := tensor(B.shape, "int32"))
    small = whole(f, "MAXIMUM", whole(f, "MINIMUM", a, 9), -9)
    for code, activation in (("ADD", 1), ("SUB", 2), ("MUL", 3)):
        whole(f, code, small, 2, fusedActivationFunction=activation)
    for code in ("ABS", "NEG", "SIGN"):
        whole(f, code, a)
    (
        whole(f, "POW", small, 9),
        whole(f, "SQUARED_DIFFERENCE", small, 3),
        whole(f, "ADD_N", small, small, small),
    )
    whole(f, "SUM", small, [1]), whole(f, "CUMSUM", small, 1), whole(f, "REDUCE_MAX", a, [1])
    whole(f, "PADV2", a, [[0, 0], [1, 0]], 2**24 + 1), whole(f, "ARG_MAX", a, 1, outputType=2)
    whole(f, "CAST", a, dtype="uint8"), whole(f, "CAST", b, dtype="bool")
    whole(f, "CAST", constant([300, -3]), dtype="uint8")
    assert_exact(f, tmp_path, A, B)


def test_a_constant_beyond_32_bits_is_refused(tmp_path):
    f = File(x := tensor((1,), "int64"))
    whole(f, "ADD", x, constant(2**40, "int64"), dtype="int64")
    with pytest.raises(qjax.QjaxError, match="does not fit the 32 bits"):
        qjax.load(f.save(tmp_path / "m.tflite"))


def test_integers_are_divided_exactly(tmp_path):
    f = File(a := tensor(A.shape, "int32"), b := tensor(B.shape, "int32"))
    for code in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
        whole(f, code, a, b), whole(f, code, a, -41)
        whole(f, "ADD", b, whole(f, code, [[-7], [9]], [[2], [-4]]))
    whole(f, "DIV", a, b, fusedActivationFunction=3), whole(f, "MEAN", a, [1])
    assert_exact(f, tmp_path, A, B)


def test_a_free_size_is_divided_towards_zero(tmp_path):
    f = File(x := tensor((1, 1), free=(1,)))
    length = whole(f, "GATHER", whole(f, "SHAPE", x, outType=2), 1)
    f("CAST", whole(f, "RANGE", whole(f, "DIV", whole(f, "SUB", 2, length), 2), 1, 1))
    path, given = f.save(tmp_path / "m.tflite"), np.ones((1, 7), np.float32)
    assert_all_equal(["range"], qjax.load(path)(given), litert(path, given))


def test_floats_are_floored_exactly(tmp_path):
    given = np.float32([[*range(-1700, 1700), 1e9, -3e12, 0.3, -1e-9]])
    f = File(x := tensor(given.shape))
    for divisor in (41, -41, 0.1):
        f("FLOOR_DIV", x, constant(divisor, "float32")), f("FLOOR_MOD", x, constant(divisor, "float32"))
    assert_exact(f, tmp_path, given)
