"""The vision transformer (Dosovitskiy et al. 2020, arXiv 2010.11929), channels-last."""

import re
from typing import Any, Literal

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.size import Size
from qjax.importers.hub.bert import BERT_BLOCK
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.transformer import HIDDEN, LOGITS, Transformer
from qjax.ops.arithmetic import Add
from qjax.ops.conv import Conv
from qjax.ops.movement import Broadcast, Identity, Reshape
from qjax.ops.requantize import Concat
from qjax.readings.model import Model

Head = Literal["Model", "ForImageClassification"]

_BLOCK = BERT_BLOCK._replace(
    attention="attention.attention",
    query="attention.attention.query",
    key="attention.attention.key",
    value="attention.attention.value",
    attention_norm="layernorm_before",
    mlp_norm="layernorm_after",
    norm_first=True,
)
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_PREPROCESSOR = "preprocessor_config.json"
# The defaults of the classes of `transformers` that prepare these models' images, by how their names start.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2, "do_center_crop": False},
    "DeiT": {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224},
}


def build(head: Head, checkpoint: Checkpoint) -> Model:
    """From "x", of the size that the position table is for."""
    setting = checkpoint.setting
    checkpoint.refuse_model_types("vit_mae")  # it drops patches at random
    checkpoint.check_settings(qkv_bias=True, is_causal=False)
    heads, activation = setting("num_attention_heads", 12), setting("hidden_act", "gelu")
    net = Transformer(checkpoint, "vit", heads, activation, setting("layer_norm_eps", 1e-12))
    x = _embeddings(net)
    for index in range(setting("num_hidden_layers", 12)):
        x = net.block(f"encoder.layer.{index}", _BLOCK, x)
    if head == "Model":
        x = net.add(Identity(), net.norm("layernorm", x), name=HIDDEN)
    else:  # The other tokens are dropped before the norm, so that they do not widen its range.
        x = net.dense("classifier", net.norm("layernorm", net.first_token(x)), output=LOGITS)
    return net.finish(x, unused=("pooler.dense.weight", "pooler.dense.bias"))


def preprocessing(checkpoint: Checkpoint) -> dict[str, Any]:
    """The model's image processor, with its defaults for what the config leaves out."""
    config = {key: value for key, value in checkpoint.json(_PREPROCESSOR).items() if value is not None}
    kind = str(config.get("image_processor_type", config.get("feature_extractor_type", "ViT")))
    family = re.split("ImageProcessor|FeatureExtractor", kind)[0]
    config = _PROCESSORS.get(family, {}) | config
    if family not in _PROCESSORS or config.get("do_pad") or config["resample"] not in list(_FILTERS):
        raise QjaxError(
            f"{_PREPROCESSOR} of {checkpoint.name} asks for padding, a rare filter, or another processor "
            "than ViT's or DeiT's, which are not read from it. Give `preprocess` with the data."
        )
    steps: dict[str, Any] = {"interpolation": _FILTERS[config["resample"]], "layout": "NHWC"}
    if config.get("do_resize", True):
        size = config["size"]
        is_short_side = isinstance(size, dict) and list(size) == ["shortest_edge"]
        steps["resize"] = size["shortest_edge"] if is_short_side else _height_and_width(size, "size")
    if config["do_center_crop"]:
        steps["crop"] = _height_and_width(config.get("crop_size"), "crop_size")
    if config.get("do_rescale", True):
        steps["scale"] = config.get("rescale_factor", 1 / 255)
    if config.get("do_normalize", True):
        steps |= {"mean": config.get("image_mean", 0.5), "std": config.get("image_std", 0.5)}
    return steps


def _embeddings(net: Transformer) -> str:
    name = "embeddings.patch_embeddings.projection"
    weight = net.take(f"{name}.weight", rank=4).transpose(2, 3, 1, 0)
    *patch, channels, width = weight.shape
    size = _height_and_width(net.checkpoint.config.get("image_size", 224), "image_size")
    image = net.input("x", (None, *size, channels))
    constants = net.constant(f"{name}.weight", weight), net.weight(f"{name}.bias", rank=1)
    x = net.add(Conv(tuple(patch)), image, *constants, name=name)
    x = net.add(Reshape((-1, int(np.prod(net.specs[x].shape[1:3])), width)), x, name="embeddings.patches")
    token = net.weight("embeddings.cls_token", rank=3)
    tokens = net.add(Broadcast((Size.of(image, 0), 1, width)), token, name="embeddings.cls_tokens")
    x = net.add(Concat(1), tokens, x, name="embeddings.concat")
    return net.add(Add(), x, net.weight("embeddings.position_embeddings", rank=3), name="embeddings.add")


def _height_and_width(size: Any, what: str) -> tuple[int, int]:
    match size:
        case int(side):
            return side, side
        case [int(height), int(width)] | {"height": int(height), "width": int(width)}:
            return height, width
    raise QjaxError(f"The model's {what} must be a side, or a height and a width, not {size!r:.60}.")
