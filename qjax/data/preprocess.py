"""What happens to an example between its file and the model."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from qjax.data.dataset import Shape
from qjax.errors import QjaxError

Layout = Literal["NHWC", "NCHW"]
Size = PositiveInt | tuple[PositiveInt, PositiveInt]

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601, as in Pillow


class Preprocess(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Steps in this order: color, resize, crop, (x · scale − mean) / std, layout.

    Sizes are rounded as torchvision's `Resize` rounds them. A crop that falls between two pixels starts at
    the first, as in TensorFlow and transformers; with `crop_pct`, at the even one, as in timm.

    Attributes:
        color: The channels that the model takes.
        resize: The length of the short side, keeping the aspect ratio; or exactly (height, width).
        crop: The side, or (height, width), of a centre crop. Smaller images are padded with zeros.
        crop_pct: timm's way to give `resize`: the short side becomes floor(crop / crop_pct).
        interpolation: The Pillow filter that resizes.
        scale: A factor, which may be written as a fraction: "1/255".
        mean: One number, or one per channel, in the order of `color`.
        std: Likewise.
        layout: The order of axes that the model takes.
        input: Which input these steps are for, if the data has several.
    """

    color: Literal["rgb", "bgr", "gray"] | None = None
    resize: Size | None = None
    crop: Size | None = None
    crop_pct: Annotated[float, Field(gt=0, le=2)] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    scale: PositiveFloat = 1.0
    mean: float | tuple[float, ...] = 0.0
    std: PositiveFloat | tuple[PositiveFloat, ...] = 1.0
    layout: Layout | None = None
    input: str | None = None

    @field_validator("scale", mode="before")
    @classmethod
    def _read_fraction(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        numerator, slash, denominator = value.partition("/")
        try:
            return float(Fraction(numerator) / Fraction(denominator if slash else 1))
        except (ValueError, ZeroDivisionError):
            raise ValueError(f"{value!r} is neither a number nor a fraction such as 1/255") from None

    @model_validator(mode="after")
    def _check_crop_pct(self) -> Self:
        if self.crop_pct is not None and (self.resize is not None or not isinstance(self.crop, int)):
            raise ValueError("crop_pct needs one number as crop, and takes the place of resize")
        return self


def completed_for_images(steps: Preprocess, shape: Shape | None) -> Preprocess:
    """`steps`, with the colour, size and layout that they leave open taken from the model's input shape."""
    if shape is None or len(shape) not in (3, 4):
        return steps
    layout = steps.layout or _layout_of(shape) or "NHWC"
    if len(shape) == 3:
        shape = (*shape, 1)
    elif layout == "NCHW":
        shape = (shape[0], shape[2], shape[3], shape[1])
    _, height, width, channels = shape
    found: dict[str, Any] = {"layout": layout, "color": steps.color or ("gray" if channels == 1 else "rgb")}
    if height and width and steps.crop is None and not isinstance(steps.resize, tuple):
        found["resize" if steps.resize is None else "crop"] = (height, width)
    return steps.model_copy(update=found)


def fit_image(pixels: np.ndarray, steps: Preprocess) -> np.ndarray:
    """Colour, resize and crop for one image of shape (height, width, channels)."""
    if steps.color is not None:
        pixels = _recolor(pixels, steps.color)
    if size := _resized(pixels.shape[:2], steps):
        pixels = _resize(pixels, size, Image.Resampling[steps.interpolation.upper()])
    return pixels if steps.crop is None else _centre_crop(pixels, steps)


def fit_corners(corners: np.ndarray, size: Sequence[int], steps: Preprocess) -> np.ndarray:
    """Boxes in pixels of an image of this height and width, as fractions of what `fit_image` leaves of it.

    A box is left, top, right and bottom. One that the crop cuts is cut too.
    """
    resized = _resized(size, steps) or size
    fractions = corners / np.tile(size[::-1], 2)
    if steps.crop is None:
        return fractions
    start, kept = (np.tile(pair[::-1], 2) for pair in _window(resized, steps))
    return np.clip((fractions * np.tile(resized[::-1], 2) - start) / kept, 0, 1)


def finish_images(images: np.ndarray, steps: Preprocess, shape: Shape | None) -> np.ndarray:
    """Scale, mean, std and layout for NHWC images. A model with no channel axis gets grey ones as NHW."""
    images = _normalize(images, steps, channel_axis=-1)
    if shape is not None and len(shape) == 3 and images.shape[-1] == 1:
        return images[..., 0]
    return np.ascontiguousarray(_arranged(images, steps.layout))


def prepare_array(batch: np.ndarray, steps: Preprocess, shape: Shape | None) -> np.ndarray:
    """All steps for a batch from an array, which need not hold images.

    Unlike image files, arrays are never resized or recoloured unasked: a wrong shape is more likely a wrong
    file. Only the channel axis is moved or added, where that gives just the shape that the model takes.
    """
    as_images = any((steps.color, steps.resize, steps.crop, steps.layout))
    if batch.ndim not in (3, 4):
        if as_images:
            raise QjaxError(
                f"color, resize, crop and layout are for images, but an example has shape {batch.shape[1:]}."
            )
        return _normalize(batch, steps, channel_axis=-1)
    stored = (_layout_of(batch.shape) or steps.layout or "NHWC") if batch.ndim == 4 else "NHWC"
    channel_axis = 1 if stored == "NCHW" else -1
    images = batch[..., None] if batch.ndim == 3 else np.moveaxis(batch, channel_axis, -1)
    steps = steps.model_copy(update={"layout": steps.layout or _layout_of(shape) or stored})
    if as_images:
        return finish_images(np.stack([fit_image(image, steps) for image in images]), steps, shape)
    if not _fits(batch, shape) and _fits(_arranged(images, steps.layout), shape):
        return finish_images(images, steps, shape)
    return _normalize(batch, steps, channel_axis)


def _layout_of(shape: Shape | None) -> Layout | None:
    """Which axis of a batch of images looks like its channels, if either does."""
    if shape is not None and len(shape) == 4:
        for channel_counts in ((1, 3), (2, 4)):
            if shape[3] in channel_counts:
                return "NHWC"
            if shape[1] in channel_counts:
                return "NCHW"
    return None


def _fits(batch: np.ndarray, shape: Shape | None) -> bool:
    if shape is None or len(shape) != batch.ndim:
        return False
    return all(wanted in (None, size) for size, wanted in zip(batch.shape[1:], shape[1:], strict=True))


def _arranged(images: np.ndarray, layout: Layout | None) -> np.ndarray:
    return np.moveaxis(images, -1, 1) if layout == "NCHW" else images


def _recolor(pixels: np.ndarray, color: str) -> np.ndarray:
    channels = pixels.shape[-1]
    if channels not in (1, 3, 4):
        raise QjaxError(f"color: {color} needs grey, RGB or RGBA images, but these have {channels} channels.")
    if channels == 1:
        return pixels if color == "gray" else pixels.repeat(3, axis=-1)
    rgb = pixels[..., :3]
    if color != "gray":
        return rgb if color == "rgb" else rgb[..., ::-1]
    gray = np.asarray(Image.fromarray(rgb).convert("L")) if rgb.dtype == np.uint8 else rgb @ _LUMA
    return gray[..., None]


def _resized(size: Sequence[int], steps: Preprocess) -> tuple[int, int] | None:
    """The height and width that an image of this size is resized to, if it is."""
    wanted = steps.resize
    if steps.crop_pct is not None and isinstance(steps.crop, int):
        wanted = max(1, math.floor(steps.crop / steps.crop_pct))
    if isinstance(wanted, int):
        return wanted * size[0] // min(size), wanted * size[1] // min(size)
    return wanted


def _resize(pixels: np.ndarray, size: tuple[int, int], method: Image.Resampling) -> np.ndarray:
    if pixels.dtype == np.uint8 and pixels.shape[-1] == 3:
        return np.asarray(Image.fromarray(pixels).resize(size[::-1], method))
    # Pillow has no other mode whose channels are independent, so these go one plane at a time.
    planes = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), -1, 0)
    return np.stack([np.asarray(Image.fromarray(plane).resize(size[::-1], method)) for plane in planes], -1)


def _window(size: Sequence[int], steps: Preprocess) -> tuple[list[int], list[int]]:
    """The crop's top and left, which are negative where the image is padded, and its height and width."""
    kept, whole = (
        np.broadcast_to(steps.crop or size, 2).tolist(),
        math.floor if steps.crop_pct is None else round,
    )
    spare = (length - wanted for length, wanted in zip(size, kept, strict=True))
    return [whole(count / 2) if count >= 0 else -(-count // 2) for count in spare], kept


def _centre_crop(pixels: np.ndarray, steps: Preprocess) -> np.ndarray:
    (top, left), (height, width) = _window(pixels.shape[:2], steps)
    missing = (max(height - pixels.shape[0], 0), max(width - pixels.shape[1], 0), 0)
    if any(missing):
        pixels = np.pad(pixels, [(count // 2, (count + 1) // 2) for count in missing])
    top, left = max(top, 0), max(left, 0)
    # A view would keep the whole photograph alive until its batch is stacked.
    return pixels[top : top + height, left : left + width].copy()


def _normalize(batch: np.ndarray, steps: Preprocess, channel_axis: int) -> np.ndarray:
    if (steps.scale, steps.mean, steps.std) == (1, 0, 1):
        return batch
    channels = batch.shape[channel_axis] if batch.ndim > 1 else 1
    along_channels = [1] * batch.ndim
    along_channels[channel_axis] = -1

    def per_channel(name: str) -> np.ndarray:
        values = np.asarray(getattr(steps, name), np.float32)
        if values.size not in (1, channels):
            raise QjaxError(
                f"{name} has {values.size} values, but examples of shape {batch.shape[1:]} have {channels} "
                "channel(s). Give one value, or one per channel."
            )
        return values.reshape(along_channels)

    # In float64 first, so that a scale of 1/255 gives the same float32 as dividing by 255.
    scaled = np.multiply(batch, steps.scale, dtype=np.float64).astype(np.float32)
    return (scaled - per_channel("mean")) / per_channel("std")
