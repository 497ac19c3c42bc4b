import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

import qjax
from qjax.errors import QjaxError
from qjax.importers.builder import Builder
from qjax.ops.resize import COORDINATES, NEAREST, Resize


def runtime_resize(op, x):
    attributes = (
        f'mode = "{op.mode}", nearest_mode = "{op.nearest}", '
        f'coordinate_transformation_mode = "{op.coordinates}"'
    )
    opset = 11 if op.coordinates == "tf_half_pixel_for_nn" else 19
    proto = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": {opset}]>
        model (float[1,1,H,W] x, int64[4] sizes) => (float[1,1,A,B] y) <float[0] none = {{}}> {{
            y = Resize <{attributes}> (x, none, none, sizes)
        }}""")
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return session.run(None, {"x": x[None, None], "sizes": np.array([1, 1, *op.sizes])})[0][0, 0]


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_matches_onnx_runtime(coordinates):
    x = np.random.default_rng(0).random((14, 26), np.float32)
    modes = [("linear", "floor"), *(("nearest", rule) for rule in NEAREST)]
    for (mode, nearest), sizes in itertools.product(modes, [(46, 13), (1, 52)]):
        op = Resize(sizes, mode=mode, coordinates=coordinates, nearest=nearest)
        np.testing.assert_allclose(op.apply(x[None, ..., None])[0, ..., 0], runtime_resize(op, x), atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_16_bit_codes_are_the_rounded_float_form(mode):
    op, builder = Resize(scales=(2.0, 4.0, 0.5), mode=mode), Builder()
    model = builder.build(builder.add(op, builder.input("x", (None, 3, 3, 4, 2))))
    x = np.random.default_rng(0).normal(size=(2, 3, 3, 4, 2)).astype(np.float32)
    sim = qjax.quantize(model, qjax.Recipe(activations="uint16", ranges="minmax"), x)
    integer, step = qjax.lower(sim), float(sim.qparams["resize"].scale)
    assert not integer.float_ops
    np.testing.assert_array_equal(integer(x), sim(x))
    np.testing.assert_allclose(integer(x), model(sim.qparams["x"].fake_quantize(x)), rtol=0, atol=0.52 * step)


def test_an_unknown_mode_is_refused():
    with pytest.raises(QjaxError, match="resize mode 'cubic'"):
        Resize((2, 2), mode="cubic")
