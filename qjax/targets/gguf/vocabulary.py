"""A tokenizer as llama.cpp's entries `tokenizer.*`. It has no rules in the file, only names for its own."""

import json
import re
from typing import Any

from qjax.errors import QjaxError
from qjax.graph.graph import Graph
from qjax.targets.gguf.source import TokenizerSource, source_of

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPACE = "▁"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# By the patterns that split a text in turn, and whether a piece that is a token skips the merges.
_PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((r"\p{N}", _GPT2), False): "smollm",
    ((_QWEN2,), False): "qwen2",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding"}  # sic
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}

Entries = dict[str, Any]


def vocabulary(graph: Graph, size: int) -> tuple[Entries, list[str]]:
    """The entries for a table of `size` tokens, and a warning for each way in which they fall short."""
    source = source_of(graph, TokenizerSource)
    if source.failure:
        return {"tokenizer.ggml.model": "none"}, [
            f"The file has no tokenizer, so llama.cpp can give it token ids but no text. {source.failure}"
        ]
    model, cautions = source.saved["model"], list[str]()
    unusual = [
        key for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix") if model.get(key)
    ]
    if model["type"] != "BPE" or unusual or not (model.get("byte_level") or model.get("byte_fallback")):
        variant = f" with {unusual[0]}" if unusual else " without bytes" * (model["type"] == "BPE")
        raise _refusal(f"model, {model['type']}{variant}")
    tokens, types = _tokens(source.saved, size, cautions)
    if model.get("byte_level"):
        entries = _byte_level(source.saved)
    else:
        entries = _sentence_piece(source.saved, tokens, types, cautions)
    entries |= {"tokens": tokens, "token_type": types, **_special(source, size, cautions)}
    entries = {f"tokenizer.ggml.{key}": value for key, value in entries.items()}
    templates = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in source.templates.items()}
    if default := templates.pop("default", None):
        entries["tokenizer.chat_template"] = default
    entries |= {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}
    return entries | ({"tokenizer.chat_templates": list(templates)} if templates else {}), cautions


def _refusal(what: str) -> QjaxError:
    return QjaxError(
        f"qjax knows no tokenizer of llama.cpp with this one's {what}. It writes byte-level BPE "
        f"({', '.join(_PRE_TOKENIZERS.values())}) and SentencePiece's BPE with byte fallback. For a file "
        "that takes token ids alone, load the model from a folder without the tokenizer's files."
    )


def _tokens(saved: Entries, size: int, cautions: list[str]) -> tuple[list[str], list[int]]:
    """A table often has more columns than there are tokens, and llama.cpp wants a text for each."""
    known = {index: (text, _NORMAL) for text, index in saved["model"]["vocab"].items()}
    if max(known, default=0) >= size:
        raise QjaxError(
            f"The tokenizer has the id {max(known)}, but the model knows only {size} tokens. "
            "Put the model's own tokenizer in its folder."
        )
    for token in saved["added_tokens"]:
        known[token["id"]] = token["content"], _CONTROL if token["special"] else _USER_DEFINED
    if beyond := [text for index, (text, _) in known.items() if index >= size]:
        cautions.append(f"The file lacks the added tokens {beyond!r:.200}, which the model does not know.")
    flags = ("lstrip", "rstrip", "single_word")
    if fussy := [token["content"] for token in saved["added_tokens"] if any(map(token.get, flags))]:
        cautions.append(
            f"GGUF cannot hold {', '.join(flags)}, so llama.cpp may split a text otherwise around the tokens "
            f"{fussy!r:.200}."
        )
    pairs = [known.get(index, (f"[PAD{index}]", _UNUSED)) for index in range(size)]
    return [text for text, _ in pairs], [kind for _, kind in pairs]


def _steps(part: Entries | None) -> list[Entries]:
    """Those of a normalizer or a pre-tokenizer, without the sequences around them."""
    if part and part["type"] == "Sequence":
        nested = next(value for value in part.values() if isinstance(value, list))
        return [step for inner in nested for step in _steps(inner)]
    return [part] if part else []


def _pattern(step: Entries) -> str | None:
    """What the step splits off as pieces of their own."""
    if step["type"] == "Digits" and step["individual_digits"]:
        return r"\p{N}"
    if step["type"] == "Split" and step.get("behavior", "Isolated") == "Isolated":
        return step["pattern"].get("Regex", {}).get("pattern")
    return None


def _shown(steps: list[Entries]) -> str:
    return f"{json.dumps(steps, ensure_ascii=False):.400}"


def _byte_level(saved: Entries) -> Entries:
    normalizers = _steps(saved["normalizer"]) + _steps(saved.get("piece_normalizer"))
    if normalizers not in ([], [{"type": "NFC"}]):  # which Qwen has, and which leaves nearly all text alone
        raise _refusal(f"normalizer, {_shown(normalizers)}")
    steps, whole = _steps(saved["pre_tokenizer"]), bool(saved["model"].get("ignore_merges"))
    key: Any = tuple(map(_pattern, steps)), whole
    if key not in _PRE_TOKENIZERS:
        raise _refusal(f"pre-tokenizer, {_shown(steps)}{' with ignore_merges' * whole}")
    # llama.cpp insists on a merge. No piece is ever this one's half.
    merges = [" ".join(pair) for pair in saved["model"]["merges"]] or [f"{_SPACE} {_SPACE}"]
    return {"model": "gpt2", "pre": _PRE_TOKENIZERS[key], "merges": merges}


def _sentence_piece(saved: Entries, tokens: list[str], types: list[int], cautions: list[str]) -> Entries:
    """llama.cpp joins the neighbours that make the token of the best score, so scores follow the merges."""
    model, normalizers = saved["model"], _steps(saved["normalizer"]) + _steps(saved.get("piece_normalizer"))
    ids, splits = model["vocab"], _steps(saved["pre_tokenizer"])
    at_spaces = [(step.get("pattern"), step.get("behavior")) for step in splits] == [
        ({"String": _SPACE}, "MergedWithNext")
    ]
    if splits and (not at_spaces or any(_SPACE in text[1:] for text in ids)):
        raise _refusal(f"pre-tokenizer, {_shown(splits)}")
    match normalizers:
        case [{"type": "Metaspace", "replacement": "▁", "whitespace_match": "only_space", "prepend": when}]:
            has_prefix = when != "never"
            if has_prefix:
                cautions.append(
                    "llama.cpp puts a space before a text even if it starts with one, and after each special "
                    "token. This tokenizer may not, so such texts can get other tokens."
                )
        case _ if normalizers in ([_PREPEND, _REPLACE], [_REPLACE]):
            has_prefix = _PREPEND in normalizers
        case _:
            raise _refusal(f"normalizer, {_shown(normalizers)}")
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    if model.get("ignore_merges") or not ids.keys() >= set(single_bytes):
        raise _refusal("ignore_merges" if model.get("ignore_merges") else "byte fallback, which lacks bytes")
    for text in single_bytes:
        types[ids[text]] = _BYTE
    if model.get("unk_token") in ids:
        types[ids[model["unk_token"]]] = _UNKNOWN
    merges, ranks = [tuple(pair) for pair in model["merges"]], dict[str, int]()
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    words = {text for text, kind in zip(tokens, types, strict=True) if kind == _NORMAL}
    halves = ((text[:at], text[at:]) for text in words for at in range(1, len(text)))
    if unlisted := set(filter(words.issuperset, halves)).difference(merges):
        cautions.append(
            f"llama.cpp joins any two tokens that make a third, but this tokenizer has no merge for "
            f"{len(unlisted)} such pairs, as for {min(unlisted)}. Some texts can get other tokens."
        )
    scores = [-float(ranks.get(text, len(merges))) for text in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": has_prefix}


def _special(source: TokenizerSource, size: int, cautions: list[str]) -> Entries:
    if source.start[1:] or source.end[1:]:
        raise _refusal(f"post-processor, which puts the ids {source.start} and {source.end} around a text")
    ids = {_ROLES[role]: index for role, index in source.special.items()}
    stops = [*([ids["eos"]] if "eos" in ids else []), *source.stops]
    ids |= dict(zip(["bos"], source.start, strict=False))
    ids |= dict(zip(("eos", "eot", "eom"), dict.fromkeys([*source.end, *stops]), strict=False))
    ids = {role: index for role, index in ids.items() if 0 <= index < size}
    if "eos" not in ids:
        cautions.append("The checkpoint names no eos_token, so llama.cpp stops at a token of its own choice.")
    entries = {f"{role}_token_id": index for role, index in ids.items()}
    return entries | {"add_bos_token": bool(source.start), "add_eos_token": bool(source.end)}
