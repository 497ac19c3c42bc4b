"""How the file that a model came from is called, so that an export can stand in for it."""

from dataclasses import dataclass

OUTPUT_KINDS = ("logits", "probabilities", "indices")


@dataclass(frozen=True)
class Port:
    """An input or an output as the source declares it. Graphs themselves have no float16 and no int64.

    Attributes:
        name: the tensor's name in the file.
        dtype: NumPy's name for its type in the file.
        key: its name in a TFLite signature.
        axes: for each axis, the name that the file gives it if it is free, else None.
    """

    name: str
    dtype: str
    key: str | None = None
    axes: tuple[str | None, ...] = ()


@dataclass(frozen=True)
class Interface:
    """Ports are in the order of the graph's inputs and outputs, so a pass may rename tensors.

    Attributes:
        format: "onnx", "tflite" or "hub". Only code for that format knows what the metadata means.
        signature: the name of the TFLite signature that was read.
        metadata: the file's own entries by name, in their order.
    """

    format: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    signature: str | None = None
    metadata: tuple[tuple[str, str | bytes], ...] = ()
