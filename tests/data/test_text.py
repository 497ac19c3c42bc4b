import json

import numpy as np
import pytest

from qjax import QjaxError, QjaxWarning
from qjax.data.source import load

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "##s", '"', ","]
CONFIG = {"max_position_embeddings": 70, "vocab_size": 10, "label2id": {"NEGATIVE": 0, "POSITIVE": 1}}
FREE = (None, None)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")

    def read(name, text, config=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | (config or {})))
        (tmp_path / name).write_bytes(text.encode())
        return load(tmp_path / name, **{"tokenizer": tmp_path} | options)

    return read


def rows(data):
    batch = data.take(range(len(data)))
    return [
        ids[mask == 1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.tsv", 'sentence\tlabel\n" good, films\t1\nbad\t0\n', {}),
        ("a.csv", '\ufeffid,Label, Text\r\n7,positive,""" Good,\nfilms"\r\n,,\r\n8,NEGATIVE,bad\r\n', {}),
        ("a.csv", 'text;label\n""" good, films";1,0\nbad;0', {}),
        ("a.csv", '"text"\t"label"\n""" good, films"\t"1"\n"bad"\t"0"', {}),
        ("a.csv", 'text,label\n""" good, films",3.0\nbad,02', {"classes": [2, 3, 1]}),
        ("a.jsonl", '{"text": "\\" good, films", "label": 1.0}\n\n{"label": 0, "text": "bad"}', {}),
        (
            "a.tsv",
            'review\tmood\n" good, films\tup\nbad\tdown',
            {"columns": {"text": "review", "label": "mood"}, "classes": ["down", "up"]},
        ),
        ("a.tsv", 'text\tlabel\n" good, films\tre\u0301ussi\nbad\traté', {"classes": ["raté", "réussi"]}),
    ],
)
def test_each_form_of_a_table_gives_the_same_examples(read, name, text, options):
    data = read(name, text, **options)
    assert rows(data) == [[2, 8, 4, 9, 6, 7, 3], [2, 5, 3]]
    labels = data.take([0, 1])["label"]
    assert (labels.tolist(), labels.dtype) == ([1, 0], np.int32)


@pytest.mark.parametrize(
    "text",
    [
        "text;label\ngood, bad, film;1\nbad, good, film;1",
        "text,label\ngood; bad; film,1\nbad; good; film,1",
        "text\ngood; bad; film\nbad; good; film",
    ],
)
def test_a_separator_in_the_text_is_not_taken_for_the_files(read, text):
    mark = VOCABULARY.index("[UNK]" if "good;" in text else ",")
    assert rows(read("a.csv", text)) == [[2, 4, mark, 5, mark, 6, 3], [2, 5, mark, 4, mark, 6, 3]]


@pytest.mark.parametrize(
    "config",
    [
        {"id2label": {"1": "up", "0": "down"}, "label2id": {"up": 0, "down": 1}},
        {"id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "label2id": {"up": 1, "down": 0}},
        {"id2label": {"up": 1, "down": 0}, "label2id": {"up": 1, "down": 0}},
        {"id2label": {"1": "up", "0": "down"}, "label2id": {"up": None, "down": [0]}},
        {"id2label": {"1": "up", "0": "down"}, "label2id": {"1": "up"}, "pretrained_cfg": 3},
    ],
)
def test_labels_follow_id2label_unless_it_names_nothing(read, config):
    assert read("a.csv", "text,label\ngood,up\nbad,down", config).take([0, 1])["label"].tolist() == [1, 0]


def test_a_zero_shows_that_labels_are_indices_of_classes_named_from_one(read):
    config = {"id2label": {"0": "1", "1": "2", "2": "3"}}
    for text, expected in (("good,0\nbad,2", [0, 2]), ("good,1\nbad,3", [0, 2])):
        assert read("a.csv", f"text,label\n{text}", config).take([0, 1])["label"].tolist() == expected
    with pytest.raises(QjaxError, match="no class is called 0"):
        read("a.csv", "text,label\ngood,0\nbad,3", config)


@pytest.mark.parametrize(
    "text",
    [
        "text;label;price, EUR\ngood;1;2,5",
        'text;label;"a,b,c,d"\ngood;1;x',
        "text;label;it's, or 'x'\ngood;1;x",
        'text,label,x|"y"|z|w\ngood,1,x',
        "text,label,a; b; c\ngood,1,x",
        "text\tlabel\ta, b\ngood\t1\tx",
        "text|label\ngood|1",
    ],
)
def test_a_columns_name_may_hold_another_separator(read, text):
    data = read("a.csv", text)
    assert (rows(data), data.take([0])["label"].tolist()) == ([[2, 4, 3]], [1])


def test_pairs_have_segments_and_a_fixed_length_is_kept(read):
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 6))
    batch = read("a.csv", "sentence1,sentence2,label\ngood,bad,2.5", inputs=inputs).take([0])
    assert {name: values[0].tolist() for name, values in batch.items()} == {
        "input_ids": [2, 4, 3, 5, 3, 0],
        "attention_mask": [1, 1, 1, 1, 1, 0],
        "token_type_ids": [0, 0, 0, 1, 1, 0],
        "label": 2.5,
    }


def test_batches_have_few_lengths_and_long_rows_are_truncated_with_a_count(read):
    text = "text\n" + "\n".join("good " * count for count in (1, 30, 31, 47, 63, 99, 99))
    with pytest.warns(QjaxWarning, match="1 of 6 rows .* truncated to 70 tokens"):
        data = read("a.tsv", text, limit=6)
    assert [batch["input_ids"].shape[1] for batch in data.batches(1)] == [32, 32, 48, 64, 70, 70]
    assert rows(data)[-1] == [2, *[4] * 68, 3]


def test_quotes_that_a_spreadsheet_may_have_added_are_pointed_out(read):
    with pytest.warns(QjaxWarning, match="1 texts .* in quotes"):
        read("a.tsv", 'text\n"good, bad"\n"good')


def test_plain_text_is_cut_into_whole_windows_by_a_byte_pair_tokenizer(tmp_path):
    (tmp_path / "gpt").mkdir()
    letters = sorted({*map(chr, range(33, 127)), *map(chr, range(161, 324))} - {"\xad"})
    ids = {token: index for index, token in enumerate([*letters, "ab", "Ġab", "<|endoftext|>"])}
    (tmp_path / "gpt/vocab.json").write_text(json.dumps(ids))
    (tmp_path / "gpt/merges.txt").write_text("#version: 0.2\na b\nĠ ab\n", encoding="utf-8")
    (tmp_path / "a.txt").write_bytes(b"ab ab\r\nb<|endoftext|>a b")
    data = load(tmp_path / "a.txt", tokenizer=tmp_path / "gpt", length=3)
    assert rows(data) == [[ids[t] for t in row] for row in (["ab", "Ġab", "Ċ"], ["b", "<|endoftext|>", "a"])]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.csv", "text label\ngood 1", {}, r"only \['text label'\].*semicolons between cells"),
        ("a.tsv", '"text"\t"label"\n"good"\t"1"', {}, "rename it to .csv"),
        ("a.csv", "text,label\ngood,0\nbad,1", {"classes": [1, 2]}, "no class is called 0"),
        ("a.csv", "text,label\ngood,0\nbad,2", {"classes": ["a", "b"]}, "line 3: the label '2'"),
        ("a.csv", "text,label\ngood,0.5", {"classes": ["a", "b"]}, "line 2: the label '0.5'"),
        ("a.csv", "text,label\ngood,1\ngood, bad,0", {}, "line 3: there are 3 cells"),
        ("a.csv", 'text,label\n"good,1\nbad,0', {}, "unexpected end of data"),
        ("a.csv", "text,label\ngood,", {}, "line 2: 'label' holds nothing"),
        ("a.csv", "text,label\ngood,positive\nbad,meh", {}, "line 3: the label 'meh'.*NEGATIVE"),
        ("a.csv", "text,label\ngood,positive\nbad,0", {}, "mixes numbers with label names"),
        ("a.csv", "text,label\ngood,1\nbad,1\nTotal,2\n,", {}, "line 4: .*'Total'.*row of totals"),
        ("a.tsv", "id\ttext\n1\tgood\n\tSUM:", {}, "line 3: .*row of totals"),
        ("a.csv", "text,Text\na,b", {}, "two columns called 'text'"),
        ("a.csv", "text,label\n", {}, "no examples"),
        ("a.csv", "review\ngood", {"columns": {"text": "reviews"}}, "Did you mean 'review'"),
        ("a.jsonl", '{"text": "good"}\n{"text"', {}, "line 2 is not JSON"),
        ("a.tsv", "text\ngood", {"tokenizer": None}, "needs a `tokenizer`"),
        ("a.tsv", "text\ngood", {"length": 71}, "more than the model's window of 70"),
        ("a.tsv", "text\ngood", {"length": 2}, "no room for text"),
        ("a.tsv", "text\nfilm", {"config": {"vocab_size": 6}}, "the id 6, but the model knows only 6"),
        ("a.tsv", "text1\ttext2\ngood\tbad", {"config": {"type_vocab_size": 2}}, "apart by token_type_ids"),
        ("a.tsv", "text\ngood", {"inputs": {"input_ids": FREE}}, "takes no attention_mask"),
        ("a.tsv", "text\ngood", {"inputs": {"x": (None, 8, 8, 1)}}, "but the model takes"),
        ("a.txt", "good film", {}, "4 tokens, less than one window of 70"),
    ],
)
def test_bad_text_names_the_cause(read, name, text, options, message):
    with pytest.raises(QjaxError, match=message):
        read(name, text, **options)


def test_a_folder_without_a_tokenizer_is_named(tmp_path):
    (tmp_path / "a.tsv").write_text("text\ngood")
    with pytest.raises(QjaxError, match=r"needs tokenizer\.json, vocab\.txt"):
        load(tmp_path / "a.tsv", tokenizer=tmp_path)
