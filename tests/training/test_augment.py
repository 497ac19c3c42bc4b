import jax
import numpy as np
import pytest

from qjax.training.augment import shifted


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_images_move_in_either_layout_and_channels_do_not(axes):
    x = np.zeros((40, 32, 32, 3), np.float32)
    x[:, 16, 16, 1] = 1
    moved = jax.jit(shifted)({"x": x.transpose(axes)}, jax.random.key(0))["x"]
    examples, rows, columns, channels = np.nonzero(np.transpose(np.asarray(moved), np.argsort(axes)))
    assert list(examples) == list(range(40))
    assert set(rows) == set(columns) == {14, 15, 16, 17, 18}
    assert set(channels) == {1}


def test_other_inputs_stay():
    inputs = {"x": np.ones((2, 32, 32, 32), np.float32)}
    assert shifted(inputs, jax.random.key(0)) is inputs
