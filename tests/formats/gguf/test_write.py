"""The target `gguf`, its files as the `gguf` package reads them, and `verify`."""

import warnings

import gguf
import huggingface_hub
import numpy as np
import pytest

import qjax
from qjax.cli.app import main
from qjax.graph.deferred import Deferred
from qjax.targets.gguf import contents
from tests.decoders import texts
from tests.formats.gguf.checkpoints import split_by, write_checkpoint, write_tokenizer

SCHEMES = {"q_proj": "q4_k", "k_proj": "q4_0", "v_proj": "iq4_nl", "o_proj": "q4_1", "up_proj": None}


def quantize(model, **fields):
    return qjax.quantize(model, qjax.Recipe(**{"target": "gguf", "ranges": "minmax"} | fields))


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def exit_code(*words):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, words)))
    return stop.value.code or 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
    }
    return qjax.load(write_checkpoint(tmp_path_factory.mktemp("llama"), **sizes))


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    """Every type in one file, written in several parts from weights that are never all in memory."""
    file = tmp_path_factory.mktemp("saved") / "m.gguf"
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setattr(Deferred, "keep", None)
        patch.setattr(contents, "PART_VALUES", 256 * 130)
        overrides = {f"*{name}": {"weights": scheme} for name, scheme in SCHEMES.items()}
        integer = qjax.lower(quantize(model, overrides=overrides))
        qjax.save(integer, file)
    return integer, file


@pytest.mark.long
def test_the_package_dequantizes_our_weights(saved):
    integer, file = saved
    tensors, ours = tensors_of(file), integer.real_values(integer.weights)
    for name, source, kind in (
        ("token_embd", "embed_tokens", "Q8_0"),
        ("blk.0.attn_q", "layers.0.self_attn.q_proj", "Q4_K"),
        ("blk.0.attn_k", "layers.0.self_attn.k_proj", "Q4_0"),
        ("blk.0.attn_v", "layers.0.self_attn.v_proj", "IQ4_NL"),
        ("blk.0.attn_output", "layers.0.self_attn.o_proj", "Q4_1"),
        ("blk.0.ffn_up", "layers.0.mlp.up_proj", "F16"),
        ("output_norm", "norm", "F32"),
    ):
        tensor = tensors[f"{name}.weight"]
        theirs = gguf.dequantize(tensor.data, tensor.tensor_type)
        if name[-2:] in ("_q", "_k"):
            theirs = theirs.reshape(-1, 8, 2, 256).swapaxes(1, 2).reshape(theirs.shape)
        assert tensor.tensor_type.name == kind
        assert np.asarray(ours[f"{source}.weight"]).T.tobytes() == theirs.tobytes(), name
    assert "output.weight" not in tensors
    fields = gguf.GGUFReader(file).fields
    assert fields["tokenizer.chat_template"].contents() == "{{ messages[0].content }}"
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 2


def test_our_own_file_keeps_what_gguf_needs(saved, tmp_path):
    integer, file = saved
    qjax.save(integer, own := tmp_path / "m.safetensors")
    qjax.save(qjax.load(own), again := tmp_path / "again.gguf")
    assert again.read_bytes() == file.read_bytes()
    assert exit_code("verify", file, "--model", own) == exit_code("verify", file) == 0
    with pytest.raises(qjax.QjaxError, match="does not load them"):
        qjax.load(file)


def test_a_quantized_file_is_not_compared_with_its_float_checkpoint(saved, model):
    with pytest.raises(qjax.QjaxError, match="Q8_0 there, and F16 in the model"):
        qjax.verify(saved[1], model=model)


def test_training_and_methods_add_no_bias_that_the_file_lacks(model):
    sim = quantize(model)
    trains = sim.trainable(sim.params)["weights"]
    assert trains["norm.weight"] and not any(trains[name] for name in trains if name.endswith("norm.bias"))
    with pytest.raises(qjax.QjaxError, match="'lm_head' has a bias"):
        qjax.quantize(model, qjax.Recipe(target="gguf", methods=["bias_correction"]), texts())


def test_verify_finds_damage(saved, tmp_path):
    integer, file = saved
    content, copy = file.read_bytes(), tmp_path / "m.gguf"

    def with_bytes(at, new):
        copy.write_bytes(content[:at] + new + content[at + len(new) :])
        return copy

    at = tensors_of(file)["blk.0.attn_k.weight"].data_offset
    found = qjax.verify(with_bytes(at + 5, bytes([content[at + 5] ^ 1])), model=integer)
    assert (found.mismatches, found.first_difference) == (1, "blk.0.attn_k.weight")
    base = content.index(b"rope.freq_base") + 18
    assert (
        "freq_base" in qjax.verify(with_bytes(base, np.float32(5).tobytes()), model=integer).first_difference
    )
    for place, new, message in (
        (at, np.float16(np.inf).tobytes(), "NaN or infinite"),
        (0, b"PK", "magic"),
        (content.index(b"ffn_down"), b"x", "lacks the tensor blk.0.ffn_down"),
        (content.index(b"token_type") + 18, b"\xff" * 6, "absurdly long"),
    ):
        with pytest.raises(qjax.QjaxError, match=message):
            qjax.verify(with_bytes(place, new))
    for length in (10, 3000, len(content) - 100):
        copy.write_bytes(content[:length])
        assert exit_code("verify", copy) == 2


def test_a_width_that_blocks_do_not_divide_is_named(tmp_path):
    model = qjax.load(write_checkpoint(tmp_path, "Mixtral", intermediate_size=40))
    with pytest.warns(qjax.QjaxWarning) as caught:
        plan = qjax.pipeline.prepare(model, qjax.Recipe(target="gguf", weights="q4_k")).plan
    first, second = (str(warning.message) for warning in caught)
    assert "width 96 of 'embed_tokens'" in first and "q4_1 is used" in first
    assert "width 40 of 'layers.0.block_sparse_moe.experts.0.w2'" in second and "F16 is used" in second
    assert {scheme.name for scheme in plan.schemes.values()} == {"q4_1"}
    assert not [name for name in plan.schemes if name.endswith(("w2.weight", "gate.weight"))]
    with pytest.raises(qjax.QjaxError, match="one tensor"):
        quantize(model, overrides={"*experts.1.w1": {"weights": "q4_0"}})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weights": "int4/group32"}, "GGUF has no int4/group32"),
        ({"activations": "uint8"}, "weights alone.* activations"),
        ({"activations": "int8/token"}, "weights alone"),
        ({"cache": "int8"}, "weights alone.* cache"),
    ],
)
def test_a_recipe_is_refused_before_any_work(model, fields, message, monkeypatch):
    monkeypatch.setattr(Deferred, "read", None)
    with pytest.raises(qjax.QjaxError, match=message):
        quantize(model, **fields)


def test_a_model_that_llama_cpp_would_compute_otherwise_is_refused(model, tmp_path):
    def changed(name, factor=1, offset=0):
        return model.replace(params=model.stored | {name: np.asarray(model.stored[name]) * factor + offset})

    nodes = (node.replace(clip=(0.0, 6.0)) if node.name == "norm" else node for node in model.graph.nodes)
    for other, message in (
        (changed("norm.bias", offset=1), "'norm' has a bias"),
        (changed("layers.0.mlp.up_proj.weight", factor=1e6), "up_proj.* overflows F16"),
        (qjax.Model(model.graph.replace(nodes), model.stored), "the node 'norm' was"),
        (qjax.load(write_checkpoint(tmp_path / "a", "Mistral", sliding_window=8)), "sliding_window of 8"),
        (qjax.load(write_checkpoint(tmp_path / "b", hidden_act="relu")), "hidden_act"),
        (qjax.load(write_checkpoint(tmp_path / "c", max_position_embeddings=2**32)), "a window of"),
        (qjax.trace(lambda p, x: x @ p, np.eye(2, dtype="f"), np.eye(2, dtype="f")), "this model is none"),
    ):
        with pytest.raises(qjax.QjaxError, match=message):
            qjax.save(other, tmp_path / "out" / "m.gguf")
    assert not list((tmp_path / "out").iterdir())


def test_a_tokenizer_that_fails_to_download_is_an_error(tmp_path, monkeypatch):
    def download(_, name):
        if name == "tokenizer_config.json":
            raise OSError("The connection broke.")
        return write_checkpoint(tmp_path) / name if name == "config.json" else tmp_path / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(qjax.QjaxError, match="connection broke"):
        qjax.load("hf:owner/llama")


def test_a_tokenizer_that_is_absent_unreadable_or_unknown(tmp_path):
    folder, file = write_checkpoint(tmp_path, tokenizer=None), tmp_path / "m.gguf"
    for message in ("Put tokenizer.json", "Cannot read"):
        with pytest.warns(qjax.QjaxWarning, match=f"no tokenizer.*{message}"):
            qjax.save(model := qjax.load(folder), file)
        assert not qjax.verify(file, model=model).mismatches
        (folder / "tokenizer.json").write_text("{}")
    model = qjax.load(write_tokenizer(folder, pre_tokenizer=split_by("[0-9]+")))
    with pytest.raises(qjax.QjaxError, match=r"pre-tokenizer, .*\[0-9\]\+"):
        quantize(model)
