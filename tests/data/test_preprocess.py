import numpy as np
import pytest
from PIL import Image

from qjax.data import load
from qjax.errors import QjaxError

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 11, 17, 3), np.uint8)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture
def prepared(tmp_path):
    def prepare(array, shape=None, **steps):
        np.savez_compressed(tmp_path / "d.npz", x=array)
        dataset = load(tmp_path / "d.npz", inputs=shape and {"image": shape}, preprocess=steps)
        return next(iter(dataset))["x"]

    return prepare


def test_normalization_equals_float32_division(prepared):
    expected = (PIXELS / np.float32(255) - np.float32(MEAN)) / np.float32(STD)
    steps = {"scale": "1/255", "mean": MEAN, "std": STD}
    np.testing.assert_array_equal(prepared(PIXELS, **steps), expected, strict=True)
    np.testing.assert_equal(prepared(PIXELS.transpose(0, 3, 1, 2), **steps), expected.transpose(0, 3, 1, 2))


def test_crop_rounds_halves_down_and_pads(prepared):
    np.testing.assert_equal(prepared(PIXELS, crop=(8, 12)), PIXELS[:, 1:9, 2:14])  # 1.5 and 2.5
    padded = np.pad(PIXELS, [(0, 0), (1, 2), (0, 0), (0, 0)])
    np.testing.assert_equal(prepared(PIXELS, crop=(14, 17)), padded)


def test_timm_evaluation_transform(prepared):
    # floor(7 / 0.8) = 8, and 8 * 17 / 11 = 12.4 gives 12.
    resized = np.asarray(Image.fromarray(PIXELS[0]).resize((12, 8), Image.Resampling.BICUBIC))
    result = prepared(PIXELS, crop=7, crop_pct=0.8, interpolation="bicubic")
    np.testing.assert_equal(result[0], resized[0:7, 2:9])


def test_long_side_is_rounded_down(prepared):
    assert prepared(PIXELS, resize=7).shape == (2, 7, 10, 3)  # 10.8
    assert prepared(PIXELS.transpose(0, 2, 1, 3), resize=7).shape == (2, 10, 7, 3)


def test_float_images_are_resized_without_clipping(prepared):
    images = PIXELS[:, :4, :5].astype(np.float32) * 10 - 500
    result = prepared(images, resize=(8, 15), interpolation="nearest")
    np.testing.assert_equal(result, images.repeat(2, axis=1).repeat(3, axis=2))


def test_colors(prepared):
    np.testing.assert_equal(prepared(PIXELS, color="bgr"), PIXELS[..., ::-1])
    np.testing.assert_equal(prepared(PIXELS[..., 0], color="rgb"), PIXELS[..., [0, 0, 0]])
    gray = np.asarray(Image.fromarray(PIXELS[0]).convert("L"))[..., None]
    np.testing.assert_equal(prepared(PIXELS, color="gray")[0], gray)
    np.testing.assert_allclose(prepared(PIXELS.astype(np.float32), color="gray")[0], gray, atol=0.51)


def test_only_the_channel_axis_of_an_array_follows_the_model(prepared):
    channels_first = PIXELS.transpose(0, 3, 1, 2)
    np.testing.assert_equal(prepared(PIXELS, layout="NCHW"), channels_first)
    np.testing.assert_equal(prepared(PIXELS, (1, 3, None, None)), channels_first)
    np.testing.assert_equal(prepared(channels_first, (None, 11, 17, 3)), PIXELS)
    np.testing.assert_equal(prepared(PIXELS[..., 0], (None, 1, 11, 17)), channels_first[:, :1])
    np.testing.assert_equal(prepared(PIXELS, (None, 3, 8, 8)), PIXELS)


def test_one_of_several_inputs(tmp_path):
    np.savez(tmp_path / "d.npz", a=np.ones((2, 3)), b=np.ones((2, 3)))
    with pytest.raises(QjaxError, match="several inputs"):
        load(tmp_path / "d.npz", preprocess={"scale": 2})
    batch = load(tmp_path / "d.npz", preprocess={"scale": 2, "input": "b"}).take([0])
    np.testing.assert_equal(batch, {"a": [[1, 1, 1]], "b": [[2, 2, 2]]})


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"maen": 1}, "Did you mean 'mean'"),
        ({"std": 0}, "preprocess.std"),
        ({"mean": float("nan")}, "preprocess.mean"),
        ({"scale": "1/0"}, "fraction"),
        ({"crop_pct": 0.9}, "crop_pct needs"),
        ({"mean": [1, 2]}, r"d\.npz: mean has 2 values"),
        ({"crop": 4}, "are for images"),
        ({"input": "image"}, "Unknown input"),
    ],
)
def test_bad_steps(prepared, steps, message):
    with pytest.raises(QjaxError, match=message):
        prepared(np.ones((2, 5)), **steps)
