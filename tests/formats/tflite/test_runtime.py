import numpy as np
import pytest

from qjax import QjaxError
from qjax.targets.litert.file.flatbuffer import Operator, Subgraph, Tensor
from qjax.targets.litert.file.serialize import pack
from qjax.targets.litert.session import LitertSession


@pytest.mark.parametrize("float_input", [True, False])
@pytest.mark.parametrize("length", [600, None])
def test_a_row_that_would_abort_the_softmax_is_refused(tmp_path, float_input, length):
    real = Tensor("real", (1, length or 1), free=() if length else (1,))
    x, y = (
        real.replace(name=name, dtype="int8", scale=np.float32([scale]), zero_point=np.array([zero_point]))
        for name, scale, zero_point in (("x", 1, 0), ("y", 2**-8, -128))
    )
    operators = [Operator("QUANTIZE", [real], [x])] * float_input
    operators += [Operator("SOFTMAX", [x], [y], {"beta": 1.0})]
    (path := tmp_path / "model.tflite").write_bytes(pack(Subgraph(operators[0].inputs, operators, [y])))
    session = LitertSession(path)
    rows = np.full((2, 600), -100, session.input_dtypes[0])
    rows[0, 0], rows[1, :511] = 0, 0
    assert session.run([rows])[0][:, 0].tolist() == [127, -127]
    rows[1, 511] = 0
    with pytest.raises(QjaxError, match=r"softmax 'y'.*would abort"):
        session.run([rows])
