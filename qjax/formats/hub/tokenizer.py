"""A repository's tokenizer, and what its config says about the text that the model takes."""

from types import ModuleType
from typing import Any, NamedTuple

from qjax.errors import QjaxError, require
from qjax.formats.hub.checkpoint import Checkpoint

_WORD_PIECE_SPECIALS = ("[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]")
_END_OF_TEXT = "<|endoftext|>"
_GPT2_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class TextLimits(NamedTuple):
    """None where the config does not say."""

    window: int | None  # the most tokens in a row
    vocabulary: int | None
    segments: int  # how many values of `token_type_ids` the model tells apart
    pad_id: int
    label_ids: dict[str, int]


def text_limits(checkpoint: Checkpoint) -> TextLimits:
    config = checkpoint.config if checkpoint.has("config.json") else {}

    def count(*keys: str) -> int | None:
        return next((checkpoint.setting(key, 1) for key in keys if config.get(key)), None)

    labels = config.get("label2id") or {name: index for index, name in (config.get("id2label") or {}).items()}
    return TextLimits(
        window=count("max_position_embeddings", "n_positions"),
        vocabulary=count("vocab_size"),
        segments=count("type_vocab_size") or 1,
        pad_id=count("pad_token_id") or 0,
        label_ids={str(name): int(index) for name, index in labels.items()},
    )


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    """A `tokenizers.CompiledTokenizer` that neither pads nor truncates."""
    library = require("tokenizers", "hub")
    readers = {"tokenizer.json": _saved, "vocab.txt": _word_piece, "vocab.json": _byte_pairs}
    name = next(filter(checkpoint.has, readers), None)
    try:
        if name is None:
            checkpoint.file("tokenizer.json")  # raises, and says whether the file or the hub is missing
        tokenizer = readers[name or "tokenizer.json"](library, checkpoint)
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    except Exception as error:  # The library raises plain exceptions.
        needs = "" if name else " It needs tokenizer.json, vocab.txt, or vocab.json with merges.txt."
        raise QjaxError(f"Cannot read the tokenizer of {checkpoint.name}.{needs} {error}") from error


def _saved(library: ModuleType, checkpoint: Checkpoint) -> Any:
    return library.Tokenizer.from_file(checkpoint.file("tokenizer.json"))


def _word_piece(library: ModuleType, checkpoint: Checkpoint) -> Any:
    """`BertTokenizer` of `transformers`."""
    tokens = checkpoint.file("vocab.txt").read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    ids = {token: index for index, token in enumerate(tokens)}
    if missing := [token for token in _WORD_PIECE_SPECIALS[:3] if token not in ids]:
        raise QjaxError(f"Its vocab.txt is not BERT's kind: it lacks {missing[0]}.")
    config = checkpoint.json("tokenizer_config.json") if checkpoint.has("tokenizer_config.json") else {}
    tokenizer = library.Tokenizer(library.models.WordPiece(ids, max_input_chars_per_word=100))
    tokenizer.normalizer = library.normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", "A" not in ids),
    )
    tokenizer.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    start, separator = {"ids": [ids["[CLS]"]]}, {"ids": [ids["[SEP]"]]}
    first = [piece | {"type_id": 0} for piece in (start, {"seq": "A"}, separator)]
    second = [piece | {"type_id": 1} for piece in ({"seq": "B"}, separator)]
    tokenizer.post_processor = library.processors.TemplateProcessing(first, first + second)
    tokenizer.add_special_tokens([token for token in _WORD_PIECE_SPECIALS if token in ids])
    return tokenizer


def _byte_pairs(library: ModuleType, checkpoint: Checkpoint) -> Any:
    """`GPT2Tokenizer` of `transformers`."""
    ids = checkpoint.json("vocab.json")
    if _END_OF_TEXT not in ids:
        raise QjaxError(f"Its vocab.json is not GPT-2's kind: it lacks {_END_OF_TEXT}. Add tokenizer.json.")
    files = checkpoint.file("vocab.json"), checkpoint.file("merges.txt")
    tokenizer = library.Tokenizer(library.models.BPE(*files, byte_level=True))
    tokenizer.pre_tokenizer = library.pre_tokenizers.Split(library.Regex(_GPT2_PIECES))
    tokenizer.add_special_tokens([_END_OF_TEXT])
    return tokenizer
