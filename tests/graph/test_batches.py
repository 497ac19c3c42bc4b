import jax.numpy as jnp
import numpy as np
import pytest

from qjax import QjaxError
from qjax.graph.batches import Batches
from qjax.graph.graph import Graph, Input

GRAPH = Graph((Input("x", (None, 2), (2, 2)),), (), ("x",))
X, Y = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([2, 0, 1])


@pytest.mark.parametrize("batch", [(X, Y), (X, Y.tolist()), ({"x": X}, Y)])
def test_labels_may_follow_the_inputs_in_a_tuple(batch):
    for source in (batch, [batch], iter([batch])):
        (read,) = Batches(GRAPH, source)
        np.testing.assert_array_equal(read.inputs["x"], X)
        np.testing.assert_array_equal(read.labels, Y)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.where(X == 3, np.nan, X).astype(jnp.bfloat16), "NaN or infinity in 'x'.*row 1"),
        ({"x": [[1, 2], [3]]}, "rows of one shape"),
        (X + 1j, "real numbers"),
    ],
)
def test_unfit_arrays_are_refused(source, message):
    with pytest.raises(QjaxError, match=message):
        Batches(GRAPH, source)
