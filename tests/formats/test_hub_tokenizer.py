"""Each right value here is what `transformers` 5.27 gives for the same files."""

import json

import pytest
import tokenizers

import qjax
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.tokenizer import read_tokenizer

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "good", "bad", "<s>", "[", "]"]
LETTERS = sorted({*map(chr, range(33, 127)), *map(chr, range(161, 324))} - {"\xad"})
A, SPACE, END = LETTERS.index("a"), LETTERS.index("Ġ"), len(LETTERS)
ADDED = {"10": {"content": "[E2]", "special": True}, "9": {"content": "e1", "special": False}}
CASES = [
    ("bert", {"added_tokens_decoder": ADDED}, "[E2] E1", [2, 10, 9, 3]),
    ("bert", {"additional_special_tokens": ["good]"], "mask_token": None}, "good]", [2, 9, 3]),
    ("bert", {"cls_token": {"content": "<s>", "__type": "AddedToken"}}, "good", [6, 4, 3]),
    ("bert", {"split_special_tokens": True}, "[SEP]", [2, 7, 0, 8, 3]),
    ("bert", {"do_lower_case": False}, "Good", [2, 0, 3]),
    ("bert", {"strip_accents": False}, "bád", [2, 0, 3]),
    ("gpt2", {"add_prefix_space": True}, "a", [SPACE, A]),
]
CASES = [
    (*case, saved) for case in CASES for saved in (False, True) if not saved or "cls_token" not in case[1]
]
CASES.append(("gpt2", {"add_bos_token": True}, "a", [END, A], False))


def write_tokenizer(folder, kind="bert", saved=False, **settings):
    if kind == "bert":
        (folder / "vocab.txt").write_text("\n".join(WORDS))
    else:
        ids = {token: index for index, token in enumerate([*LETTERS, "<|endoftext|>"])}
        (folder / "vocab.json").write_text(json.dumps(ids))
        (folder / "merges.txt").write_text("#version: 0.2\n")
    if saved:  # without the settings, which then go against it
        _, (state,) = read_tokenizer(Checkpoint(folder)).compiled.__reduce__()
        tokenizers.Tokenizer.from_str(state.decode()).save(folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def batch(folder, text, config=None, **options):
    (folder / "config.json").write_text(json.dumps(config or {}))
    (folder / "a.jsonl").write_text(json.dumps({"text": text}))
    return qjax.data.load(folder / "a.jsonl", tokenizer=folder, **options).take([0])


def ids(*arguments, **options):
    found = batch(*arguments, **options)
    return found["input_ids"][found["attention_mask"] == 1].tolist()


@pytest.mark.parametrize(("kind", "settings", "text", "expected", "saved"), CASES)
def test_settings_are_followed(tmp_path, kind, settings, text, expected, saved):
    assert ids(write_tokenizer(tmp_path, kind, saved, **settings), text) == expected


def test_older_files_add_tokens(tmp_path):
    (write_tokenizer(tmp_path) / "added_tokens.json").write_text('{"[E2]": 10, "e1": 9}')
    (tmp_path / "special_tokens_map.json").write_text('{"sep_token": "<s>"}')
    assert ids(tmp_path, "E1 [E2]") == [2, 9, 10, 6]


def test_both_sides_and_the_padding_token_are_the_tokenizers(tmp_path):
    write_tokenizer(tmp_path, truncation_side="left", padding_side="left", model_max_length=4)
    with pytest.warns(qjax.QjaxWarning, match="truncated to 4"):
        assert ids(tmp_path, "bad good bad") == [2, 4, 5, 3]
    found = batch(tmp_path, "good", length=5)
    assert found["input_ids"].tolist() == [[1, 1, 2, 4, 3]]
    assert found["attention_mask"].tolist() == [[0, 0, 1, 1, 1]]


def test_robertas_window_leaves_out_the_positions_before_its_padding_id(tmp_path):
    write_tokenizer(tmp_path, model_max_length=10**30)
    config = {"model_type": "roberta", "max_position_embeddings": 8, "pad_token_id": 1}
    with pytest.warns(qjax.QjaxWarning, match="truncated to 6"):
        assert len(ids(tmp_path, "good " * 9, config)) == 6


def test_a_cased_vocabulary_is_lowered_unless_told_and_that_is_said(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*WORDS, "A", "a"]))
    with pytest.warns(qjax.QjaxWarning, match="do_lower_case"):
        assert ids(tmp_path, "A") == [2, 10, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "vocabulary alone does not describe"),
        ({"padding_side": "both"}, "padding_side .* 'left' or 'right'"),
        ({"model_max_length": "long"}, "model_max_length .* a count"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(tmp_path, settings, message):
    with pytest.raises(qjax.QjaxError, match=message):
        ids(write_tokenizer(tmp_path, **settings), "good")
