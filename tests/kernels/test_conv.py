import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax import lax

from qjax.errors import QjaxError
from qjax.kernels import conv
from qjax.kernels.conv import conv_float, conv_int8, patches, window_slices


class Layer(NamedTuple):
    x: tuple
    w: tuple
    strides: tuple = (1, 1)
    dilation: tuple = (1, 1)
    padding: tuple = ((1, 1), (1, 1))

    @property
    def options(self):
        groups = self.x[-1] // self.w[-2]
        return {"strides": self.strides, "dilation": self.dilation, "groups": groups, "padding": self.padding}

    def operands(self, dtype=np.int8, limit=128, seed=0):
        rng = np.random.default_rng(seed)
        return [rng.integers(-limit, limit, shape).astype(dtype) for shape in (self.x, self.w)]


LAYERS = {
    "wide": Layer((2, 9, 7, 67), (3, 3, 67, 35)),
    "wide, strided, dilated": Layer((2, 13, 12, 33), (3, 2, 33, 19), (2, 3), (2, 3), ((0, 3), (2, 0))),
    "window sums": Layer((2, 6, 7, 40), (3, 3, 40, 1)),
    "stem": Layer((2, 21, 23, 3), (7, 7, 3, 20), (2, 2), padding=((3, 3), (3, 2))),
    "narrow": Layer((3, 6, 11, 16), (3, 3, 16, 16)),
    "narrow, dilated rows": Layer((1, 9, 11, 2), (3, 2, 2, 1), (1, 3), (2, 1)),
    "narrow, dilated columns": Layer((1, 9, 11, 3), (2, 3, 3, 5), dilation=(1, 2)),
    "one channel": Layer((2, 7, 8, 1), (3, 3, 1, 6)),
    "one channel, large window": Layer((2, 12, 9, 1), (10, 6, 1, 6), (2, 2)),
    "pointwise": Layer((2, 7, 6, 9), (1, 1, 9, 5), (2, 2), padding=((0, 0), (1, 0))),
    "grouped": Layer((2, 7, 6, 12), (3, 2, 4, 6), (2, 1), (1, 2)),
    "grouped window sums": Layer((2, 5, 5, 6), (2, 2, 3, 2)),
    "depthwise": Layer((3, 8, 9, 19), (3, 3, 1, 19), (2, 2), padding=((0, 1), (1, 1))),
    "depthwise multiplier": Layer((2, 8, 9, 3), (2, 3, 1, 6), (1, 2), (3, 2)),
    "depthwise, large window": Layer((2, 9, 17, 3), (8, 7, 1, 3), (1, 2), (1, 2)),
    "1d": Layer((2, 19, 5), (4, 5, 7), (2,), (1,), ((3, 0),)),
    "1d wide": Layer((2, 19, 35), (3, 35, 21), (1,), (2,), ((2, 2),)),
    "1d depthwise, large window": Layer((2, 60, 4), (51, 1, 4), (2,), (1,), ((3, 0),)),
    "3d": Layer((2, 4, 5, 6, 3), (2, 2, 3, 3, 4), (1, 2, 1), (2, 1, 1), ((1, 0), (0, 1), (1, 1))),
    "3d depthwise": Layer((1, 4, 5, 4, 2), (2, 1, 2, 1, 4), (2, 1, 1), (1, 1, 2), ((1, 0), (0, 0), (0, 1))),
}
FLOAT_FORMS = [
    "narrow",
    "stem",
    "1d",
    "pointwise",
    "grouped",
    *(name for name in LAYERS if "depthwise" in name),
]


def numpy_conv(x, w, *, strides, dilation, groups, padding, pad_value=0):
    """The definition, one output pixel and one group at a time."""
    x = np.pad(x.astype(np.int64), [(0, 0), *padding, (0, 0)], constant_values=pad_value)
    spans = (np.array(w.shape[:-2]) - 1) * dilation + 1
    out = (x.shape[1:-1] - spans) // strides + 1
    y = np.empty((len(x), *out, w.shape[-1]), np.int32)
    for pixel in np.ndindex(*out):
        first = np.multiply(pixel, strides)
        window = x[:, *map(slice, first, first + spans, dilation)]
        pairs = zip(np.split(window, groups, -1), np.split(w, groups, -1), strict=True)
        y[:, *pixel] = np.concatenate([np.tensordot(a, b, w.ndim - 1) for a, b in pairs], -1)
    return y


def int8_kernel(layer):
    return lambda x, w, pad_value: conv_int8(x, w, pad_value=pad_value, **layer.options)


@pytest.mark.long
@pytest.mark.parametrize("name", LAYERS)
def test_int8_equals_numpy(name):
    layer = LAYERS[name]
    kernel = jax.jit(int8_kernel(layer))
    x, w = layer.operands()
    lowest, highest = np.int8(-128), np.int8(127)
    for a, b, pad_value in [
        (x, w, np.int8(-7)),
        (np.full_like(x, lowest), np.full_like(w, lowest), lowest),
        (np.full_like(x, highest), np.full_like(w, lowest), highest),
    ]:
        expected = numpy_conv(a, b, pad_value=pad_value, **layer.options)
        np.testing.assert_array_equal(kernel(a, b, pad_value), expected, strict=True)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name, layer in LAYERS.items() if layer.options["groups"] == 1])
def test_gpu_form_equals_numpy(name):
    """Depthwise and grouped layers have one form for every platform."""
    layer = LAYERS[name]
    x, w = layer.operands()
    padded = np.pad(x, [(0, 0), *layer.padding, (0, 0)])
    y = jax.jit(conv._patch_conv, static_argnums=(2, 3))(padded, w, layer.strides, layer.dilation)
    np.testing.assert_array_equal(y, numpy_conv(x, w, **layer.options), strict=True)


@pytest.mark.parametrize("name", LAYERS)
def test_cuda_program_holds_no_integer_convolution_without_a_trial(name):
    def program(platform):
        export = jax.export.export(jax.jit(int8_kernel(LAYERS[name])), platforms=[platform])
        return export(*LAYERS[name].operands(), np.int8(0)).mlir_module()

    assert "stablehlo.convolution" not in program("cuda")
    if name == "wide":
        assert "stablehlo.convolution" in program("cpu")


@pytest.mark.long
@pytest.mark.parametrize("name", ["narrow", "grouped", "depthwise", "1d depthwise, large window"])
def test_int8_under_vmap_with_64_bit_types(name):
    layer = LAYERS[name]
    cases = [(*layer.operands(seed=seed), np.int8(seed)) for seed in (1, 2)]
    with jax.enable_x64(True):
        y = jax.jit(jax.vmap(int8_kernel(layer)))(*map(np.stack, zip(*cases, strict=True)))
    expected = np.stack([numpy_conv(x, w, pad_value=z, **layer.options) for x, w, z in cases])
    np.testing.assert_array_equal(y, expected, strict=True)


def xla_conv(x, w, *, strides, dilation, groups, padding):
    axes = "HWD"[: x.ndim - 2]
    layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return lax.conv_general_dilated(
        x, w, strides, padding, None, dilation, layout, groups, precision="highest"
    )


@pytest.mark.long
@pytest.mark.parametrize("name", FLOAT_FORMS)
def test_float_value_and_derivatives_equal_those_of_xla(name):
    """Small whole numbers make every sum exact in any order."""
    layer = LAYERS[name]

    def derivatives(convolve, operands, tangents):
        convolve = functools.partial(convolve, **layer.options)
        y, dy = jax.jvp(convolve, operands, tangents)
        return y, dy, *jax.vjp(convolve, *operands)[1](dy % 5)

    arguments = [layer.operands(np.float32, 4, seed) for seed in (0, 1)]
    ours, theirs = (jax.jit(functools.partial(derivatives, f))(*arguments) for f in (conv_float, xla_conv))
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.long
@pytest.mark.parametrize("operand", [0, 1])
def test_depthwise_gradient_of_one_operand_under_vmap(operand):
    layer = LAYERS["depthwise"]
    x, w = layer.operands(np.float32, 4)

    def per_sample(convolve):
        gradient = jax.grad(lambda x, w: (convolve(x, w, **layer.options) ** 2).sum(), operand)
        return jax.jit(jax.vmap(gradient, (0, None)))(x[:, None], w)

    np.testing.assert_array_equal(per_sample(conv_float), per_sample(xla_conv), strict=True)


def test_program_does_not_grow_with_a_large_depthwise_window():
    layer = Layer((1, 64, 64, 4), (31, 31, 1, 4))
    assert (
        len(jax.jit(int8_kernel(layer)).lower(*layer.operands(), np.int8(0)).as_text().splitlines()) < 31 * 31
    )


@pytest.mark.parametrize("window", [(2, 3), (9, 6)])
def test_windows_are_in_the_order_of_the_weights(window):
    x = np.arange(2 * 11 * 13 * 3, dtype=np.uint16).reshape(2, 11, 13, 3)
    spans = (window[0], 2 * window[1] - 1)
    expected = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))[:, ::3, :, :, :, ::2]
    expected = np.moveaxis(expected, 3, -1).reshape(*expected.shape[:3], -1)
    rows, views = jax.jit(
        lambda x: [f(x, window, strides=(3, 1), dilation=(1, 2)) for f in (patches, window_slices)]
    )(x)
    np.testing.assert_array_equal(rows, expected, strict=True)
    np.testing.assert_array_equal(np.concatenate(views, -1), expected, strict=True)


def test_kernel_that_does_not_fit_the_channels_is_refused():
    layer = LAYERS["grouped"]
    with pytest.raises(QjaxError, match="12 input channels in 2 group"):
        conv_float(*layer.operands(np.float32), **layer.options | {"groups": 2})
