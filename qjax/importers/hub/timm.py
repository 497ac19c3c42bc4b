"""What timm's configs have in common (huggingface/pytorch-image-models)."""

import math
import statistics
from typing import Any

from qjax.errors import QjaxError
from qjax.importers.hub.checkpoint import Checkpoint

# These only act in training, or show in the weights' shapes.
_HARMLESS_ARGUMENTS = {
    *("num_classes", "in_chans", "stem_width", "base_width", "channels"),
    *("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"),
}
_DEFAULT_ARGUMENTS = {
    **{"global_pool": "avg", "output_stride": 32, "cardinality": 1, "stem_type": "", "avg_down": False},
    **{"replace_stem_pool": False, "act_layer": "relu", "aa_layer": None, "label_offset": 0},
}
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def image_size(checkpoint: Checkpoint) -> tuple[int, int, int]:
    """The height, width and channels that the model was trained on."""
    match _data_config(checkpoint).get("input_size", [3, 224, 224]):
        case [int(channels), int(height), int(width)]:
            return height, width, _arguments(checkpoint).get("in_chans") or channels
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
        **{key: _per_channel(config.get(key, usual), channels) for key, usual in _IMAGENET.items()},
        "layout": "NHWC",
    }


def class_count(checkpoint: Checkpoint) -> int | None:
    places = (_arguments(checkpoint), checkpoint.config, _data_config(checkpoint))
    return next((place["num_classes"] for place in places if place.get("num_classes") is not None), None)


def check_standard(checkpoint: Checkpoint) -> None:
    """Refuses options that change the arithmetic but not the weights, such as another activation."""
    config = checkpoint.config
    options = {
        "global_pool": config.get("global_pool", "avg"),
        "label_offset": _data_config(checkpoint).get("label_offset", 0),
        **_arguments(checkpoint),
    }
    changed = {
        key: value
        for key, value in options.items()
        if key not in _HARMLESS_ARGUMENTS and (key, value) not in _DEFAULT_ARGUMENTS.items()
    }
    if changed:
        raise QjaxError(
            f"{checkpoint.name} is a variant of {config['architecture']} with {changed}. "
            f"Supported: the plain architecture, with any {', '.join(sorted(_HARMLESS_ARGUMENTS))}."
        )


def _per_channel(values: Any, channels: int) -> tuple[float, ...]:
    """timm averages statistics that are for another number of channels."""
    values = tuple(values) if isinstance(values, list | tuple) else (values,)
    return values if len(values) == channels else (statistics.fmean(values),)


def _arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    return _section(checkpoint, "model_args")


def _data_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Older repositories have these keys at the top level."""
    config = _section(checkpoint, "pretrained_cfg") or checkpoint.config
    return {key: value for key, value in config.items() if value is not None}


def _section(checkpoint: Checkpoint, key: str) -> dict[str, Any]:
    if not isinstance(section := checkpoint.config.get(key) or {}, dict):
        raise QjaxError(f"{key} in the config of {checkpoint.name} must be a mapping, not {section!r:.60}.")
    return section
