"""A repository's tokenizer as `transformers` sets it up, and the limits of the text that a model takes."""

import json
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple

from qjax.errors import QjaxError, QjaxWarning, require
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.limits import MAX_TOKEN_ID

Settings = dict[str, Any]

_SETTINGS, _SAVED = "tokenizer_config.json", "tokenizer.json"
_WORD_PIECE_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_BYTE_PAIR_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_GPT2_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NORMALIZER_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# Classes of `transformers`, without "Tokenizer" and "Fast": those that take tokenizer.json as it is, and
# those that a vocabulary alone is enough for.
_AS_SAVED = ("PreTrained", "TokenizersBackend")
_WORD_PIECE_CLASSES = ("Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert", "ConvBert", "LayoutLM")
_BYTE_PAIR_CLASSES = ("GPT2", "CodeGen")
# These number their positions from after the padding token's id.
_OFFSET_POSITIONS = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"),
    *("camembert", "mpnet", "longformer", "data2vec-text", "ibert", "xmod"),
)
_UNLIMITED = 1e20  # `transformers` writes a greater length where there is none


class TextLimits(NamedTuple):
    """None where the model's config does not say."""

    window: int | None  # the most tokens in a row
    vocabulary: int | None
    segments: int  # how many values of `token_type_ids` the model tells apart
    pad_id: int


class Tokenizer(NamedTuple):
    compiled: Any  # a `tokenizers.CompiledTokenizer` that neither pads nor truncates
    splits_special_tokens: bool
    max_length: int | None
    truncation_side: str
    padding_side: str
    pad_id: int | None
    editable: Any  # the `tokenizers.Tokenizer` that it was compiled from

    def encode(self, texts: list[Any], length: int | None = None) -> list[Any]:
        """The encoding of each text or pair, of at most `length` tokens."""
        cut = length and require("tokenizers", "hub").Truncation(length, direction=self.truncation_side)
        splits = self.splits_special_tokens
        return self.compiled.encode_batch(texts, truncation=cut, encode_special_tokens=splits)


def text_limits(checkpoint: Checkpoint) -> TextLimits:
    config = checkpoint.optional_json("config.json")

    def count(*keys: str) -> int | None:
        return next((checkpoint.setting(key, 1) for key in keys if config.get(key)), None)

    window = count("max_position_embeddings", "n_positions")
    pad_id = None if config.get("pad_token_id") == -1 else count("pad_token_id")  # Older Llamas say so.
    if window and config.get("model_type") in _OFFSET_POSITIONS:
        window -= (pad_id or 1) + 1
    return TextLimits(window, count("vocab_size"), count("type_vocab_size") or 1, pad_id or 0)


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    library = require("tokenizers", "hub")
    readers = {_SAVED: _saved, "vocab.txt": _word_piece, "vocab.json": _byte_pairs}
    settings = checkpoint.optional_json(_SETTINGS)
    name = next(filter(checkpoint.has, readers), None)
    try:
        if name is None:
            checkpoint.file(_SAVED)  # raises, and says whether the file or the hub is missing
        if name != _SAVED and "added_tokens_decoder" not in settings:
            settings = _with_older_files(checkpoint, settings)
        return _finished(library, readers[name or _SAVED](library, checkpoint, settings), settings)
    except Exception as error:  # The library raises plain exceptions.
        needs = "" if name else " It needs tokenizer.json, vocab.txt, or vocab.json with merges.txt."
        raise QjaxError(f"Cannot read the tokenizer of {checkpoint.name}.{needs} {error}") from error


def _with_older_files(checkpoint: Checkpoint, settings: Settings) -> Settings:
    settings = settings | checkpoint.optional_json("special_tokens_map.json")
    special = set(map(_content, _special_tokens(settings)))
    added = checkpoint.optional_json("added_tokens.json").items()
    tokens = {index: {"content": text, "special": text in special} for text, index in added}
    return settings | {"added_tokens_decoder": tokens}


def _finished(library: ModuleType, tokenizer: Any, settings: Settings) -> Tokenizer:
    """Applies the settings that do not depend on the kind of vocabulary."""
    _add_tokens(library, tokenizer, settings)
    sides = []
    for key, saved in (("truncation_side", tokenizer.truncation), ("padding_side", tokenizer.padding)):
        sides.append(settings.get(key, saved.direction if saved else "right"))
        if sides[-1] not in ("left", "right"):
            raise QjaxError(f"{key} in its {_SETTINGS} must be 'left' or 'right', not {sides[-1]!r:.40}.")
    pad = settings.get("pad_token") or (tokenizer.padding and tokenizer.padding.pad_token)
    length = settings.get("model_max_length", settings.get("max_len")) or _UNLIMITED
    if not isinstance(length, int | float) or length < 1:
        raise QjaxError(f"model_max_length in its {_SETTINGS} must be a count, not {length!r:.40}.")
    tokenizer.padding = tokenizer.truncation = None
    compiled = tokenizer.compile()
    return Tokenizer(
        compiled,
        splits_special_tokens=bool(settings.get("split_special_tokens")),
        max_length=int(length) if length < _UNLIMITED else None,
        truncation_side=sides[0],
        padding_side=sides[1],
        pad_id=compiled.token_to_id(_content(pad)) if pad else None,
        editable=tokenizer,
    )


def _add_tokens(library: ModuleType, tokenizer: Any, settings: Settings) -> None:
    """A token that the vocabulary lacks gets the next free id, so their order counts."""
    listed = settings.get("added_tokens_decoder") or {}
    tokens = {listed[index]["content"]: listed[index] for index in sorted(listed, key=int)}
    saved = {token.content for token in tokenizer.compile().added_tokens.values()}
    for token in _special_tokens(settings):
        if _content(token) not in saved:
            tokens.setdefault(_content(token), (token if isinstance(token, dict) else {}) | {"special": True})
    for text, flags in tokens.items():
        given = {flag: flags[flag] for flag in _TOKEN_FLAGS if flag in flags}
        tokenizer.add_tokens([library.AddedToken(text, **given)])


def _special_tokens(settings: Settings) -> list[Any]:
    """Each is its text, or a mapping with its flags."""
    roles = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    named = [settings.get(key) for key in (*roles, *settings) if key.endswith("_token")]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    tokens = (*named, *(extra.values() if isinstance(extra, dict) else extra))
    return [token for token in tokens if token and isinstance(token, str | dict)]


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _class(settings: Settings) -> str | None:
    name = settings.get("tokenizer_class")
    return name and name.removesuffix("Fast").removesuffix("Tokenizer")


def _check_class(settings: Settings, classes: tuple[str, ...]) -> None:
    if _class(settings) not in (None, *classes):
        raise QjaxError(
            f"It is a {settings['tokenizer_class']}, which a vocabulary alone does not describe. Save it "
            f"with transformers, which writes a {_SAVED}, and give that folder as `tokenizer`."
        )


def _default_tokens(settings: Settings, defaults: dict[str, str], ids: dict[str, int]) -> None:
    for role, token in defaults.items():
        if token in ids:
            settings.setdefault(role, token)


def _set_text_options(library: ModuleType, tokenizer: Any, settings: Settings) -> None:
    """The options that `transformers` takes from its settings, whatever a saved tokenizer has."""
    if isinstance(normalizer := tokenizer.normalizer, library.normalizers.BertNormalizer):
        for key in _NORMALIZER_SETTINGS.keys() & settings.keys():
            setattr(normalizer, _NORMALIZER_SETTINGS[key], settings[key])
        tokenizer.normalizer = normalizer
    if "add_prefix_space" in settings and _is_byte_level(tokenizer.model):
        prefix = library.piece_normalizers.PrefixSpace()
        tokenizer.piece_normalizer = prefix if settings["add_prefix_space"] else None


def _is_byte_level(model: Any) -> bool:
    """The library shows it only in the model's saved form."""
    return bool(json.loads(model.__getstate__()).get("byte_level"))


def _set_template(
    library: ModuleType, tokenizer: Any, start: list[int], end: list[int], repeats_start: bool
) -> None:
    def part(segment: int, before: list[int]) -> list[dict[str, Any]]:
        pieces: list[dict[str, Any]] = [{"ids": before}, {"seq": "AB"[segment]}, {"ids": end}]
        return [{**piece, "type_id": segment} for piece in pieces if piece != {"ids": []}]

    first, second = part(0, start), part(1, start if repeats_start else [])
    tokenizer.post_processor = library.processors.TemplateProcessing(first, first + second)


def _check_ids(ids: Iterable[Any]) -> None:
    """The library aborts the process if it cannot allocate its table."""
    if (greatest := max((each for each in ids if isinstance(each, int)), default=0)) > MAX_TOKEN_ID:
        raise QjaxError(f"It has the id {greatest:,}, above the limit of {MAX_TOKEN_ID:,}.")


def _saved(library: ModuleType, checkpoint: Checkpoint, settings: Settings) -> Any:
    tokenizer = library.Tokenizer.from_file(checkpoint.file(_SAVED))
    saved = checkpoint.json(_SAVED)
    if isinstance(vocabulary := saved["model"].get("vocab"), dict):  # a list is numbered by position
        _check_ids(vocabulary.values())
    _check_ids(token.get("id") for token in saved.get("added_tokens") or ())
    if _class(settings) not in _AS_SAVED:
        _set_text_options(library, tokenizer, settings)
    return tokenizer


def _word_piece(library: ModuleType, checkpoint: Checkpoint, settings: Settings) -> Any:
    """`BertTokenizer` of `transformers`."""
    _check_class(settings, _WORD_PIECE_CLASSES)
    tokens = checkpoint.file("vocab.txt").read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    ids = {token: index for index, token in enumerate(tokens)}
    needed = ("unk_token", "cls_token", "sep_token")
    unknown, start, end = (_content((_WORD_PIECE_TOKENS | settings)[role]) for role in needed)
    if missing := [token for token in (unknown, start, end) if token not in ids]:
        raise QjaxError(f"Its vocab.txt is not BERT's kind: it lacks {missing[0]}.")
    if "A" in ids and "do_lower_case" not in settings:
        warnings.warn(
            f"The vocabulary of {checkpoint.name} has capitals, but text is put in lower case, as "
            f'transformers does unless {_SETTINGS} has "do_lower_case": false.',
            QjaxWarning,
            stacklevel=2,
        )
    _default_tokens(settings, _WORD_PIECE_TOKENS, ids)
    model = library.models.WordPiece(ids, unk_token=unknown, max_input_chars_per_word=100)
    tokenizer = library.Tokenizer(model)
    tokenizer.normalizer = library.normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    _set_text_options(library, tokenizer, settings)
    _set_template(library, tokenizer, [ids[start]], [ids[end]], repeats_start=False)
    return tokenizer


def _byte_pairs(library: ModuleType, checkpoint: Checkpoint, settings: Settings) -> Any:
    """`GPT2Tokenizer` of `transformers`."""
    _check_class(settings, _BYTE_PAIR_CLASSES)
    ids = checkpoint.json("vocab.json")
    _check_ids(ids.values())
    if _class(settings) is None and (marker := _BYTE_PAIR_TOKENS["eos_token"]) not in ids:
        raise QjaxError(f"Its vocab.json is not GPT-2's kind: it lacks {marker}. Add {_SAVED}.")
    _default_tokens(settings, _BYTE_PAIR_TOKENS, ids)
    files = checkpoint.file("vocab.json"), checkpoint.file("merges.txt")
    tokenizer = library.Tokenizer(library.models.BPE(*files, byte_level=True))
    tokenizer.pre_tokenizer = library.pre_tokenizers.Split(library.Regex(_GPT2_PIECES))
    _set_text_options(library, tokenizer, settings)
    if settings.get("add_bos_token") or settings.get("add_eos_token"):
        _add_tokens(library, tokenizer, settings)  # The two may be among them.
        to_id = tokenizer.compile().token_to_id
        start, end = (
            [to_id(_content(settings[role]))] if settings.get(f"add_{role}") and settings.get(role) else []
            for role in ("bos_token", "eos_token")
        )
        _set_template(library, tokenizer, start, end, repeats_start=True)
    return tokenizer
