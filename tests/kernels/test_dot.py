import jax
import numpy as np
import pytest

from qjax.kernels.dot import matmul


def random_bytes(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-128, 128, shape, dtype=np.int8) for shape in shapes]


def assert_exact(product, a, b):
    expected = (a.astype(np.int64) @ b.astype(np.int64)).astype(np.int32)
    np.testing.assert_array_equal(jax.jit(product)(a, b), expected, strict=True)


@pytest.mark.parametrize(
    ("shape", "outputs"),
    [
        ((7,), 3),
        ((1, 1), 1),
        ((0, 4), 2),
        ((1, 513), 1000),
        ((67, 131), 1),
        ((3, 43, 259), 67),
        ((300, 3), 129),
    ],
)
def test_dot_equals_numpy(shape, outputs):
    assert_exact(matmul, *random_bytes(shape, (shape[-1], outputs)))


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3, 33, 65), (2, 3, 65, 35)),
        ((2, 1, 5, 7), (3, 7, 1)),
        ((33, 67), (3, 67, 41)),
        ((4, 1, 9), (9, 2)),
    ],
)
def test_matmul_broadcasts_as_numpy_does(shapes):
    assert_exact(matmul, *random_bytes(*shapes))


@pytest.mark.parametrize(("a", "b"), [(-128, -128), (-128, 127), (127, 127)])
def test_extremes_neither_saturate_nor_round(a, b):
    """Pairs of these products overflow 16 bits, and their sum is past float32's whole numbers."""
    assert_exact(matmul, np.full((33, 4099), a, np.int8), np.full((4099, 35), b, np.int8))


def test_shifted_unsigned_codes_do_not_saturate():
    shifted, w = np.full(2, 255 - 128, np.int8), np.full((2, 1), 127, np.int8)
    assert matmul(shifted, w) + 128 * w.sum() == 64770


def test_dot_under_vmap_with_64_bit_types():
    with jax.enable_x64(True):
        assert_exact(jax.vmap(matmul), *random_bytes((3, 5, 7), (3, 7, 2)))
