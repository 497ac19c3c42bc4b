import numpy as np
import pytest

import qjax
from qjax.importers.builder import Builder
from qjax.ops.layer_norm import LayerNorm, RMSNorm


@pytest.mark.long
@pytest.mark.parametrize(
    ("op", "scheme", "width"),
    [(LayerNorm(1e-12), "int16", 768), (LayerNorm(0.1), "uint8", 7), (RMSNorm(), "uint12", 4096)],
)
def test_codes_equal_the_rounded_float64_norm_away_from_ties(op, scheme, width):
    rng, builder = np.random.default_rng(0), Builder()
    gamma, beta = rng.normal(size=(2, width)).astype(np.float32)
    # Rows from nearly constant to the full range, one that is constant, and one with a lone outlier.
    x = (rng.normal(size=(40, width)) * np.geomspace(1e-3, 5, 40)[:, None] + 1).astype(np.float32)
    x[0], x[1, 2] = 1, 30
    inputs = builder.input("x", (None, width)), builder.constant("g", gamma), builder.constant("b", beta)
    model = builder.build(builder.add(op, *inputs, output="y"))
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(activations=scheme, ranges="minmax"), x))
    source, result = integer.qparams["x"], integer.qparams["y"]

    codes = np.asarray(source.quantize(x))
    real = (codes.astype(np.int64) - int(source.zero_point)) * np.float64(source.scale)
    real -= real.mean(-1, keepdims=True) if op.centred else 0
    exact = real / np.sqrt((real**2).mean(-1, keepdims=True) + op.epsilon) * gamma + beta
    exact = exact / np.float64(result.scale) + int(result.zero_point)
    clear = np.abs(exact % 1 - 0.5) > 0.01
    expected = np.clip(np.rint(exact), result.scheme.qmin, result.scheme.qmax)
    assert clear.mean() > 0.9
    np.testing.assert_array_equal(np.asarray(integer.run_codes(codes))[clear], expected[clear])
