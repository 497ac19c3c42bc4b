"""Opens a .gguf file with the `gguf` package, and checks that its tensors are those of its architecture."""

from pathlib import Path
from typing import Any

import numpy as np

from qjax.errors import QjaxError, require
from qjax.targets.gguf.decoder import ARCHITECTURES, BIASED, HEAD, ROUTER, STRETCHES, TABLE

gguf = require("gguf", "gguf")
_LONGEST_LIST = 2**21


class _Reader(gguf.GGUFReader):  # type: ignore[name-defined]
    """The package reads on past the end of a file, for as long as a damaged count says."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        self.data: np.ndarray = np.asarray(self.data)  # whose slices cost far less than a memmap's
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError("it ends too early")
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, offset: int, raw_type: int) -> Any:
        if int(raw_type) == gguf.GGUFValueType.ARRAY and self._get(offset + 4, np.uint64)[0] > _LONGEST_LIST:
            raise ValueError("a list in its header is absurdly long")
        return super()._get_field_parts(offset, raw_type)


def damaged(file: Path, reason: object) -> QjaxError:
    return QjaxError(f"{file} is damaged, or no GGUF file: {reason}. Write, copy or download it again.")


def read(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entries of the header, and the package's tensors by name."""
    try:
        with np.errstate(all="raise"):
            reader = _Reader(file)
        entries = {key: field.contents() for key, field in reader.fields.items()}
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise damaged(file, error) from error
    if (architecture := entries.get("general.architecture")) not in list(ARCHITECTURES.values()):
        raise QjaxError(
            f"{file} has the architecture {architecture!r:.40}. qjax verifies "
            f"{', '.join(dict.fromkeys(ARCHITECTURES.values()))}."
        )
    if entries.get("split.count", 1) not in (0, 1):
        raise QjaxError(f"{file} is one part of a split file. Join them with `llama-gguf-split --merge`.")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    try:
        _check_tensors(architecture, entries, tensors)
        _check_tokenizer(entries, shape_of(tensors[f"{TABLE}.weight"])[0])
        start = int(reader.data_offset)
        for tensor in reader.tensors:
            if tensor.data_offset != start:
                raise ValueError(f"{tensor.name} does not follow the tensor before it")
            start += gguf.GGUFWriter.ggml_pad(int(tensor.n_bytes), int(reader.alignment))
    except (TypeError, ValueError) as error:
        raise damaged(file, error) from error
    return entries, tensors


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(map(int, tensor.shape[::-1]))


def _check_tensors(architecture: str, entries: dict[str, Any], tensors: dict[str, Any]) -> None:
    def setting(key: str, default: Any = None) -> Any:
        value = entries.get(f"{architecture}.{key}") or default
        if not isinstance(value, int | float) or not 0 < value < np.inf:
            raise ValueError(f"it has no positive {architecture}.{key}")
        return value

    setting("context_length"), setting("attention.layer_norm_rms_epsilon"), setting("rope.freq_base", 1)
    width, inner, heads = map(setting, ("embedding_length", "feed_forward_length", "attention.head_count"))
    size = setting("attention.key_length", width // heads)
    keys = setting("attention.head_count_kv", heads) * size
    layer = {"attn_q": (heads * size, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    layer |= {"attn_output": (width, heads * size)}
    mlp = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    own: dict[str, tuple[int, ...]] = {**layer, "attn_norm": (width,), "ffn_norm": (width,)}
    if experts := entries.get(f"{architecture}.expert_count"):
        own |= {ROUTER: (experts, width), **{f"{name}_exps": (experts, *x) for name, x in mlp.items()}}
        if setting("expert_used_count") > experts:
            raise ValueError("it uses more experts than it has")
    else:
        own |= mlp
    if architecture == "qwen3":
        own |= {"attn_q_norm": (size,), "attn_k_norm": (size,)}
    table = setting("vocab_size", len(entries.get("tokenizer.ggml.tokens", ()))), width
    needed = {f"{TABLE}.weight": table, "output_norm.weight": (width,)}
    optional = {f"{HEAD}.weight": table, f"{STRETCHES}.weight": (size // 2,)}
    for index in range(min(setting("block_count"), len(tensors))):
        needed |= {f"blk.{index}.{name}.weight": shape for name, shape in own.items()}
        optional |= {
            f"blk.{index}.{name}.bias": own[name][:1] for name in BIASED[architecture] if name in own
        }
    if missing := [name for name in needed if name not in tensors]:
        raise ValueError(f"it lacks the tensor {missing[0]}")
    shapes = needed | optional
    for name, tensor in tensors.items():
        if name not in shapes:
            raise ValueError(f"its architecture has no place for the tensor {name}")
        if shape_of(tensor) != shapes[name]:
            raise ValueError(
                f"{name} has the shape {shape_of(tensor)}, but its header implies {shapes[name]}"
            )


def _check_tokenizer(entries: dict[str, Any], size: int) -> None:
    prefix = "tokenizer.ggml."
    own = {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}
    needed = {"gpt2": ["tokens", "merges"], "llama": ["tokens"]}.get(own.get("model", ""), [])
    if missing := [key for key in ("model", *needed) if key not in own]:
        raise ValueError(f"it lacks {prefix}{missing[0]}")
    for key, value in own.items():
        is_list = key in ("tokens", "token_type", "scores")
        if (is_list and len(value) != size) or (key.endswith("_token_id") and value >= size):
            raise ValueError(f"{prefix}{key} does not fit its table of {size} tokens")
