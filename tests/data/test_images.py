import numpy as np
import pytest
from PIL import Image

from qjax.data import load
from qjax.errors import QjaxError

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = RGB[..., 0]


def write(folder, *names):
    """Image number n has the value n everywhere."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 6), number).save(folder / name)


def contents(dataset):
    batch = next(iter(dataset))
    return batch["x"][:, 0, 0, 0].tolist(), batch["label"].tolist() if "label" in batch else None


def test_sorted_order_and_strays(tmp_path):
    write(tmp_path, "dog/b.PNG", "cat/z.png", "dog/a.bmp", "cat/more/y.png")
    (tmp_path / "__MACOSX").mkdir()
    for stray in (".DS_Store", "cat/._z.png", "dog/Thumbs.db", "__MACOSX/a.png", "notes.txt"):
        (tmp_path / stray).write_bytes(b"\0")
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    assert contents(load(tmp_path)) == ([3, 1, 2, 0], [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("names", "classes", "labels"),
    [
        (["0000/a.png", "0002/a.png", "0010/a.png"], None, [0, 2, 10]),
        (["0/a.png", "2/a.png"], ["ant", "bee", "cat"], [0, 2]),
        (["10/a.png", "20/a.png"], [20, 10], [1, 0]),
        (["cat/a.png", "dog/a.png"], ["dog", "eel", "cat"], [2, 0]),
        (["a.png", "b.png"], None, None),
        (["images/a.png", "images/b.png"], None, None),
    ],
)
def test_labels(tmp_path, names, classes, labels):
    write(tmp_path, *names)
    assert contents(load(tmp_path, classes=classes))[1] == labels


def test_classes_file(tmp_path):
    write(tmp_path, "cat/a.png", "sea lion/a.png")
    (tmp_path / "classes.txt").write_bytes("sea lion \r\neel\r\ncat\r\n\r\n".encode("utf-8-sig"))
    assert contents(load(tmp_path, classes=tmp_path / "classes.txt"))[1] == [2, 0]


def test_unclear_folders(tmp_path):
    with pytest.raises(QjaxError, match="no images"):
        load(tmp_path)
    write(tmp_path, "cat/a.png", "dog/a.png")
    with pytest.raises(QjaxError, match=r"'dog'\. Did you mean 'dogs'"):
        load(tmp_path, classes=["cat", "dogs"])
    (tmp_path / "cow").mkdir()
    with pytest.raises(QjaxError, match="cow holds no images"):
        load(tmp_path)
    write(tmp_path, "loose.png")
    with pytest.raises(QjaxError, match=r"loose\.png has no class"):
        load(tmp_path)


def palette_image():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(RGB.tobytes())
    image.info["transparency"] = bytes(range(48))
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY), np.dstack([GREY] * 3)),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
        ("deep.pgm", Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
        ("alpha.png", Image.fromarray(np.dstack([RGB, GREY])), RGB),
        ("palette.png", palette_image(), RGB),
        ("print.TIF", Image.fromarray(RGB).convert("CMYK"), RGB),
    ],
)
def test_modes(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(load(tmp_path).take([0])["x"][0], expected, strict=True)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown a quarter turn clockwise.
    Image.fromarray(RGB).save(tmp_path / "a.JPG", exif=exif)
    with Image.open(tmp_path / "a.JPG") as stored:
        np.testing.assert_equal(load(tmp_path).take([0])["x"][0], np.rot90(np.asarray(stored), -1))


@pytest.mark.parametrize("kept", [0, 10, 100])
def test_corrupt_image_is_named_when_it_is_read(tmp_path, kept):
    write(tmp_path, "a.png")
    Image.fromarray(RGB).save(tmp_path / "b.png")
    (tmp_path / "b.png").write_bytes((tmp_path / "b.png").read_bytes()[:kept])
    dataset = load(tmp_path)
    assert dataset.take([0])["x"].shape == (1, 6, 8, 3)
    with pytest.raises(QjaxError, match=r"b\.png"):
        dataset.take([1])


@pytest.mark.parametrize("shape", [(4, 5, 3), (3, 4, 5), (1, 4, 5), (4, 5, 1), (4, 5)])
@pytest.mark.parametrize("steps", [None, {"resize": 6}])
def test_images_follow_the_model(tmp_path, shape, steps):
    write(tmp_path, "a.png")
    Image.new("RGB", (20, 30)).save(tmp_path / "b.png")
    dataset = load(tmp_path, inputs={"image": (None, *shape)}, preprocess=steps)
    assert dataset.take([0, 1])["x"].shape == (2, *shape)


def test_mixed_sizes_need_a_size(tmp_path):
    write(tmp_path, "a.png")
    Image.new("RGB", (20, 30)).save(tmp_path / "b.png")
    with pytest.raises(QjaxError, match=r"a\.png has shape .*b\.png has .*crop"):
        load(tmp_path).take([0, 1])


def test_fingerprint_follows_pixels_labels_and_steps(tmp_path):
    write(tmp_path, "0/a.png", "1/a.png")
    seen = [load(tmp_path).fingerprint(), load(tmp_path, preprocess={"crop": 4}).fingerprint()]
    assert load(tmp_path).fingerprint() == seen[0]
    (tmp_path / "1").rename(tmp_path / "2")
    seen.append(load(tmp_path).fingerprint())
    write(tmp_path, "2/a.png")
    assert len({*seen, load(tmp_path).fingerprint()}) == 4


def test_imagenet_sample(shared_data):
    dataset = load(shared_data / "imagenet/val", inputs={"x": (None, 3, 224, 224)}, preprocess={"crop": 224})
    last = max((shared_data / "imagenet/val").glob("*/*.jpg"))
    batch = dataset.take([1299])
    assert (len(dataset), batch["label"][0]) == (1300, int(last.parent.name))
    with Image.open(last) as image:
        np.testing.assert_equal(
            batch["x"][0], np.asarray(image.convert("RGB"))[1:225, 1:225].transpose(2, 0, 1)
        )
