"""Which schemes and ops LiteRT's kernels can run."""

from qjax.graph.target import Site
from qjax.schemes import Scheme, scaling

_PRODUCTS = ("conv", "dense")
_BILINEAR_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


def adapt(scheme: Scheme) -> Scheme:
    """LiteRT's QUANTIZE breaks ties away from zero, and its kernels saturate at the type's own limits."""
    rounding = "half_away" if scheme.rounding == "half_even" else scheme.rounding
    return scheme.replace(rounding=rounding, narrow=scheme.narrow and scheme.bits not in (8, 16))


def is_16_bit(site: Site) -> bool:
    """Whether a node runs in a 16-bit kernel. Its 8-bit operands are then widened, which is exact."""
    return any(scheme is not None and scheme.dtype.itemsize > 1 for scheme in (*site.inputs, site.output))


def has_zero_point(scheme: Scheme) -> bool:
    return not scheme.symmetric or scaling.centre(scheme) != 0


def is_whole_byte(scheme: Scheme) -> bool:
    """Whether a scheme has all 256 codes and may take any zero point."""
    return scheme.qmax - scheme.qmin == 255 and scheme.bits == 8 and not scheme.symmetric


def objection(site: Site) -> str | None:
    """Why LiteRT cannot run a node, and what would work."""
    if site.op.kind in ("lookup", "rotary", "top_softmax"):
        return f"it has no {site.op.kind} operator. Use target='onnxruntime' or target='generic'."
    weight = site.inputs[1] if site.op.kind in _PRODUCTS and site.constant[1] else None
    operands = list(zip((*site.inputs, site.output), (*site.constant, False), strict=True))
    if weight:
        del operands[1]
    reasons = (_to_activations(scheme, constant) for scheme, constant in operands if scheme is not None)
    return next(filter(None, reasons), None) or (weight and _to_weights(weight, site)) or _to_op(site)


def _to_activations(scheme: Scheme, constant: bool) -> str | None:
    if not scheme.uniform or scheme.granularity != "tensor":
        return (
            f"its activations need an even grid with one scale, unlike {scheme.name}. Use activations='auto'."
        )
    if scheme.bits > 8 and has_zero_point(scheme):
        return (
            f"above 8 bits its zero points are 0, unlike {scheme.name}'s. Use activations='int{scheme.bits}'."
        )
    if not constant and (scheme.rounding != "half_away" or scheme.zero_point_first):
        return f"it rounds activations half away from zero, unlike {scheme.name}. Use activations='auto'."
    return None


def _to_weights(scheme: Scheme, site: Site) -> str | None:
    advice = f"Use weights='int{min(scheme.bits, 8)}'."
    if not scheme.uniform or scheme.group_size or scheme.bits > 8:
        return (
            f"its weights have at most 8 bits on an even grid, and no groups, unlike {scheme.name}. {advice}"
        )
    if site.inputs[0] and has_zero_point(scheme) and (scheme.granularity != "tensor" or is_16_bit(site)):
        return (
            f"{scheme.name} weights have a zero point, which it takes only per tensor and with 8-bit "
            f"activations. {advice}"
        )
    return None


def _to_op(site: Site) -> str | None:
    op, advice = site.op, "Change the model, or use target='generic'."
    if op.kind == "opaque":
        return f"it has no operator for JAX code that qjax does not understand. {advice}"
    if op.kind in ("conv", "max_pool", "average_pool") and len(op.strides) > 2:
        return f"its integer windows have at most two spatial axes. {advice}"
    if op.kind in ("max_pool", "average_pool") and max(op.gaps) > 1:
        return f"it has no dilated pooling. {advice}"
    if op.kind == "resize" and op.mode == "linear":
        whole = all(max(scale, 1 / scale) % 1 == 0 for scale in op.scales or ())
        if op.coordinates not in _BILINEAR_COORDINATES or len(op.sizes or op.scales) > 2 or not whole:
            return (
                "it interpolates at most two axes, to given sizes or by whole factors, with the coordinates "
                f"{', '.join(_BILINEAR_COORDINATES)}. {advice}"
            )
    return None
