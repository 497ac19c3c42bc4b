"""What timm's configs have in common (huggingface/pytorch-image-models)."""

import math
from typing import Any

from qjax.errors import QjaxError
from qjax.formats.hub.checkpoint import Checkpoint

# These only act in training, or show in the weights' shapes.
_HARMLESS_ARGUMENTS = {"num_classes", "in_chans", "drop_rate", "drop_path_rate", "drop_block_rate"}


def image_size(checkpoint: Checkpoint) -> tuple[int, int, int]:
    """The height, width and channels that the model was trained on."""
    match _data_config(checkpoint).get("input_size", [3, 224, 224]):
        case [int(channels), int(height), int(width)]:
            return height, width, channels
        case other:
            raise QjaxError(
                f"input_size of {checkpoint.name} must be [channels, height, width], not {other}."
            )


def preprocessing(checkpoint: Checkpoint) -> dict[str, Any]:
    """timm's evaluation transform, with its defaults for what the config leaves out."""
    config, (height, width, channels) = _data_config(checkpoint), image_size(checkpoint)
    share, mode = config.get("crop_pct", 0.875), config.get("crop_mode", "center")
    fit: dict[str, Any]
    if mode == "squash":
        fit = {"resize": (math.floor(height / share), math.floor(width / share)), "crop": (height, width)}
    elif mode == "center" and height == width:
        fit = {"crop": height, "crop_pct": share}
    else:
        raise QjaxError(
            f"{checkpoint.name} asks for crop_mode {mode!r} at {height}×{width}. Supported: 'squash', and "
            "'center' on squares. Give `preprocess` with the data."
        )
    return fit | {
        "color": "gray" if channels == 1 else "rgb",
        "interpolation": config.get("interpolation", "bicubic"),
        "scale": 1 / 255,
        "mean": tuple(config.get("mean", (0.485, 0.456, 0.406))),
        "std": tuple(config.get("std", (0.229, 0.224, 0.225))),
        "layout": "NHWC",
    }


def check_standard(checkpoint: Checkpoint) -> None:
    """Refuses options that change the arithmetic but not the weights, such as another activation."""
    config = checkpoint.config
    options = {"global_pool": config.get("global_pool", "avg"), **(config.get("model_args") or {})}
    changed = {
        key: value
        for key, value in options.items()
        if key not in _HARMLESS_ARGUMENTS and (key, value) != ("global_pool", "avg")
    }
    if changed:
        raise QjaxError(
            f"{checkpoint.name} is a variant of {config['architecture']} with {changed}. "
            f"Supported: the plain architecture, with any {', '.join(sorted(_HARMLESS_ARGUMENTS))}."
        )


def _data_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Older repositories have these keys at the top level."""
    return checkpoint.config.get("pretrained_cfg") or checkpoint.config
