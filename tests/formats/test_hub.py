import json
import sys

import huggingface_hub
import huggingface_hub.errors
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

import qjax
from qjax.data.preprocess import Preprocess
from qjax.importers.hub import preprocessing
from tests.conftest import skip_outside_ci

RESNET18 = "hf:timm/resnet18.a1_in1k"


def torch_resnet(weights, x):
    """ResNet v1.5 in plain NumPy, in torch's layout, with its structure read from the weights' names."""

    def windows(x, size, stride, fill):
        padded = np.pad(x, [(0, 0), (0, 0), *[(size // 2, size // 2)] * 2], constant_values=fill)
        return sliding_window_view(padded, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]

    def layer(x, conv, norm, stride):
        w = weights[f"{conv}.weight"]
        y = np.einsum("nchwij,ocij->nohw", windows(x, w.shape[-1], stride, 0), w, optimize=True)
        parts = ("weight", "bias", "running_mean", "running_var")
        gamma, beta, mean, variance = (weights[f"{norm}.{part}"][:, None, None] for part in parts)
        return (y - mean) / np.sqrt(variance + 1e-5) * gamma + beta

    x = windows(layer(x, "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max(axis=(-1, -2))
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        stride = 2 if block.endswith("0") and block != "layer1.0" else 1
        deep = f"{block}.conv3.weight" in weights
        y = layer(x, f"{block}.conv1", f"{block}.bn1", 1 if deep else stride).clip(0)
        y = layer(y, f"{block}.conv2", f"{block}.bn2", stride if deep else 1)
        y = layer(y.clip(0), f"{block}.conv3", f"{block}.bn3", 1) if deep else y
        if f"{block}.downsample.0.weight" in weights:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).clip(0)
    return x.mean(axis=(2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


def narrow_weights(depths, windows):
    rng, weights = np.random.default_rng(0), {}

    def layer(conv, norm, inputs, outputs, window):
        shape = (outputs, inputs, window, window)
        weights[f"{conv}.weight"] = rng.normal(0, (inputs * window**2) ** -0.5, shape)
        for part in ("weight", "running_var"):
            weights[f"{norm}.{part}"] = rng.uniform(0.5, 1.5, outputs)
        for part in ("bias", "running_mean"):
            weights[f"{norm}.{part}"] = rng.normal(0, 0.2, outputs)
        weights[f"{norm}.num_batches_tracked"] = np.array(1)

    channels, width = 4, 8 if len(windows) == 3 else 4
    layer("conv1", "bn1", 3, channels, 7)
    for stage, depth in enumerate(depths, 1):
        for block in (f"layer{stage}.{index}" for index in range(depth)):
            if channels != width or (stage > 1 and block.endswith("0")):
                layer(f"{block}.downsample.0", f"{block}.downsample.1", channels, width, 1)
            for index, window in enumerate(windows, 1):
                layer(f"{block}.conv{index}", f"{block}.bn{index}", channels, width, window)
                channels = width
    weights |= {"fc.weight": rng.normal(size=(5, width)), "fc.bias": rng.normal(size=5)}
    return {name: value.astype(np.float32) for name, value in weights.items()}


def write_repository(folder, weights=None, **config):
    weights = narrow_weights((2, 2, 2, 2), (3, 3)) if weights is None else weights
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18", **config}))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


def assert_matches_numpy(model, weights, x):
    expected = torch_resnet(weights, x.transpose(0, 3, 1, 2))
    np.testing.assert_allclose(model(x), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.long
def test_a_bottleneck_resnet_in_a_folder_matches_numpy(tmp_path):
    weights = narrow_weights((3, 4, 6, 3), (1, 3, 1))
    model = qjax.load(write_repository(tmp_path, weights, architecture="resnet50"))
    assert_matches_numpy(model, weights, np.random.default_rng(1).normal(size=(2, 45, 64, 3)))


@pytest.mark.long
def test_the_real_resnet18_matches_numpy_and_knows_its_images(shared_data):
    try:
        model = qjax.load(RESNET18)
    except qjax.QjaxError as error:
        skip_outside_ci(str(error))
    file = huggingface_hub.hf_hub_download(RESNET18.removeprefix("hf:"), "model.safetensors")
    images = qjax.data.load(shared_data / "imagenet/val", step=163, preprocess=preprocessing(RESNET18))
    (batch,) = images
    assert_matches_numpy(model, safetensors.numpy.load_file(file), batch["x"])
    assert (model(batch["x"]).argmax(-1) == batch["label"]).mean() > 0.5


def test_nodes_are_named_after_timms_modules_and_the_prefix_is_optional(tmp_path):
    model = qjax.load(f"hf:{write_repository(tmp_path)}")
    kinds = {node.name: node.op.kind for node in model.graph.nodes}
    assert kinds["layer1.0.conv1"] == kinds["layer2.0.downsample.0"] == "conv"
    assert kinds["layer4.1.bn2"] == "batch_norm"
    assert (model.inputs, model.outputs) == (("x",), ("logits",))
    assert qjax.load(tmp_path).graph == model.graph


def test_weights_may_be_in_shards_and_in_bfloat16(tmp_path):
    weights = {name: w.astype(ml_dtypes.bfloat16) for name, w in narrow_weights((2, 2, 2, 2), (3, 3)).items()}
    (write_repository(tmp_path) / "model.safetensors").unlink()
    files = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        safetensors.numpy.save_file({n: w for n, w in weights.items() if files[n] == file}, tmp_path / file)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    params = qjax.load(tmp_path).params
    for name in ("fc.bias", "bn1.bias", "bn1.weight"):
        np.testing.assert_array_equal(params[name], weights[name].astype(np.float32), strict=True)
    index.write_text(json.dumps({"weight_map": files | {"fc.bias": "../other.safetensors"}}))
    with pytest.raises(qjax.QjaxError, match="file beside it"):
        qjax.load(tmp_path)


def test_model_args_set_the_channels(tmp_path):
    weights = narrow_weights((2, 2, 2, 2), (3, 3))
    weights["conv1.weight"] = weights["conv1.weight"][:, :1].copy()
    arguments = {"in_chans": 1, "output_stride": 32, "zero_init_last": False}
    settings = {"input_size": [3, 16, 16], "mean": [0.25, 0.5, 0.75]}
    model = qjax.load(write_repository(tmp_path, weights, model_args=arguments, pretrained_cfg=settings))
    assert_matches_numpy(model, weights, np.random.default_rng(1).normal(size=(2, 16, 16, 1)))
    steps = Preprocess(**preprocessing(tmp_path))
    assert (steps.color, steps.mean) == ("gray", (0.5,))


def test_preprocessing_follows_the_config(tmp_path):
    settings = {"input_size": [3, 160, 160], "crop_pct": 0.8, "mean": [0.5] * 3, "std": [0.25] * 3}
    steps = Preprocess(**preprocessing(write_repository(tmp_path, pretrained_cfg=settings)))
    assert (steps.crop, steps.crop_pct, steps.scale, steps.std) == (160, 0.8, 1 / 255, (0.25,) * 3)
    write_repository(tmp_path, pretrained_cfg=settings | {"crop_mode": "squash"})
    assert Preprocess(**preprocessing(tmp_path)).resize == (200, 200)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnet50d"}, "'resnet50d'. Supported: .*resnet18, resnet34"),
        ({"architecture": None, "architectures": ["WhisperModel"]}, "'WhisperModel'. Supported"),
        ({"model_args": {"act_layer": "silu"}}, "variant of resnet18 with {'act_layer': 'silu'}"),
        ({"global_pool": "max"}, "variant of resnet18"),
        ({"architecture": "resnet34"}, "no 'layer1.2.conv1.weight'"),
        ({"model_args": {"in_chans": 1}}, "makes in_chans 1, but its weights are for 3"),
        ({"num_classes": 5, "model_args": {"num_classes": 2}}, "makes num_classes 2, but .* for 5"),
        ({"pretrained_cfg": {"label_offset": 1}}, "variant of resnet18 with {'label_offset': 1}"),
        ({"num_classes": 0}, "no place for 2 of its weights"),
    ],
)
def test_what_is_not_supported_is_named(config, message, tmp_path):
    with pytest.raises(qjax.QjaxError, match=message):
        qjax.load(write_repository(tmp_path, **config))


@pytest.mark.parametrize(
    ("name", "message"), [("config.json", "not valid JSON"), ("model.safetensors", "truncated")]
)
def test_damaged_and_missing_files_are_named(name, message, tmp_path):
    file = write_repository(tmp_path) / name
    file.write_bytes(file.read_bytes()[:-3])
    with pytest.raises(qjax.QjaxError, match=f"{name} is {message}"):
        qjax.load(tmp_path)
    file.unlink()
    with pytest.raises(qjax.QjaxError, match=f"{name} does not exist"):
        qjax.load(tmp_path)
    with pytest.raises(qjax.QjaxError, match=r"folder .*absent does not exist"):
        qjax.load(f"hf:{tmp_path}/absent")


class Gated(huggingface_hub.errors.GatedRepoError):
    def __init__(self):
        """Needs no HTTP response."""


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (huggingface_hub.errors.LocalEntryNotFoundError("offline"), "Cannot reach .* give its folder"),
        (huggingface_hub.errors.EntryNotFoundError("404"), "has no config.json"),
        (Gated(), "is gated. Ask for access"),
        (OSError("401 Unauthorized."), "401 Unauthorized. Check the name"),
    ],
)
def test_a_failed_download_says_what_to_do(failure, message, monkeypatch):
    def download(*_):
        raise failure

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(qjax.QjaxError, match=message):
        qjax.load(RESNET18)


def test_only_a_download_needs_the_hub_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert qjax.load(write_repository(tmp_path)).outputs == ("logits",)
    with pytest.raises(qjax.QjaxError, match=r"extra `hub`.*pip install huggingface_hub"):
        qjax.load(RESNET18)
