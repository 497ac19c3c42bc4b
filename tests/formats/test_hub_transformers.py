import json

import numpy as np
import pytest
import safetensors.numpy
from scipy import special

import qjax
from qjax.data.preprocess import Preprocess
from qjax.importers.hub import preprocessing

WIDTH, HEADS, VOCABULARY, WINDOW = 8, 2, 11, 6
IDS = np.array([[1, 5, 9, 2, 7], [4, 10, 3, 0, 0]])
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
PIXELS = np.random.default_rng(1).normal(size=(3, 4, 6, 3))
CONFIG = {
    **dict.fromkeys(("n_heads", "n_head", "num_attention_heads"), HEADS),
    **dict.fromkeys(("n_layers", "n_layer", "num_hidden_layers"), 2),
    **dict.fromkeys(("layer_norm_eps", "layer_norm_epsilon"), 0.1),
    "image_size": [4, 6],
}


class Twin:
    """The architectures in plain NumPy, as `transformers` has them. A weight is drawn when first used."""

    def __init__(self, prefix=""):
        self.weights, self.prefix, self.rng = {}, prefix, np.random.default_rng(0)

    def get(self, name, *shape):
        drawn = self.rng.normal(0, 0.6, shape).astype(np.float32)
        return self.weights.setdefault(self.prefix + name, drawn).astype(np.float64)

    def linear(self, name, x, size=WIDTH):
        return x @ self.get(f"{name}.weight", size, x.shape[-1]).T + self.get(f"{name}.bias", size)

    def conv1d(self, name, x, size=WIDTH):
        return x @ self.get(f"{name}.weight", x.shape[-1], size) + self.get(f"{name}.bias", size)

    def norm(self, name, x, epsilon=0.1, parts=("weight", "bias")):
        gamma, beta = (self.get(f"{name}.{part}", WIDTH) for part in parts)
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) * gamma + beta

    def embeddings(self):
        table = self.get("embeddings.word_embeddings.weight", VOCABULARY, WIDTH)
        return table, table[IDS] + self.get("embeddings.position_embeddings.weight", WINDOW, WIDTH)[:5]

    def distilbert(self, head):
        table, x = self.embeddings()
        x = self.norm("embeddings.LayerNorm", x, 1e-12)
        for layer in ("transformer.layer.0", "transformer.layer.1"):
            y = attend(*(self.linear(f"{layer}.attention.{p}_lin", x) for p in "qkv"), MASK[:, None, None])
            x = self.norm(f"{layer}.sa_layer_norm", x + self.linear(f"{layer}.attention.out_lin", y), 1e-12)
            y = self.linear(f"{layer}.ffn.lin2", gelu(self.linear(f"{layer}.ffn.lin1", x, 12)))
            x = self.norm(f"{layer}.output_layer_norm", x + y, 1e-12)
        self.prefix = ""
        if head == "ForMaskedLM":
            x = self.norm("vocab_layer_norm", gelu(self.linear("vocab_transform", x)), 1e-12)
            return x @ table.T + self.get("vocab_projector.bias", VOCABULARY)
        if head == "Model":
            return x
        return self.linear("classifier", self.linear("pre_classifier", x[:, 0]).clip(0), 3)

    def bert(self, head):
        table, x = self.embeddings()
        x = x + self.get("embeddings.token_type_embeddings.weight", 2, WIDTH)[0]
        x = self.norm("embeddings.LayerNorm", x, parts=("gamma", "beta"))
        for layer in ("encoder.layer.0", "encoder.layer.1"):
            y = self.attention(layer, "self", x, MASK[:, None, None])
            x = self.norm(f"{layer}.attention.output.LayerNorm", x + y)
            x = self.norm(f"{layer}.output.LayerNorm", x + self.mlp(layer, x))
        pooled, self.prefix = np.tanh(self.linear("pooler.dense", x[:, 0])), ""
        if head == "ForSequenceClassification":
            return self.linear("classifier", pooled, 3)
        x = gelu(self.linear("cls.predictions.transform.dense", x))
        x = self.norm("cls.predictions.transform.LayerNorm", x)
        return x @ table.T + self.get("cls.predictions.bias", VOCABULARY)

    def vit(self, head):
        name = "embeddings.patch_embeddings.projection"
        patches, weight = PIXELS.reshape(3, 2, 2, 3, 2, 3), self.get(f"{name}.weight", WIDTH, 3, 2, 2)
        x = np.einsum("nhiwjc,ocij->nhwo", patches, weight).reshape(3, 6, -1) + self.get(
            f"{name}.bias", WIDTH
        )
        x = np.concatenate([self.get("embeddings.cls_token", 1, 1, WIDTH).repeat(3, 0), x], axis=1)
        x = x + self.get("embeddings.position_embeddings", 1, 7, WIDTH)
        for layer in ("encoder.layer.0", "encoder.layer.1"):
            x = x + self.attention(layer, "attention", self.norm(f"{layer}.layernorm_before", x), True)
            x = x + self.mlp(layer, self.norm(f"{layer}.layernorm_after", x))
        x, self.prefix = self.norm("layernorm", x), ""
        return x if head == "Model" else self.linear("classifier", x[:, 0], 3)

    def gpt2(self, ids, tied=True, causal=True):
        table, length = self.get("wte.weight", VOCABULARY, WIDTH), ids.shape[1]
        x = table[ids] + self.get("wpe.weight", WINDOW, WIDTH)[:length]
        for layer in ("h.0", "h.1"):
            self.get(f"{layer}.attn.bias", 1, 1, WINDOW, WINDOW)
            fused = self.conv1d(f"{layer}.attn.c_attn", self.norm(f"{layer}.ln_1", x), 3 * WIDTH)
            mask = np.tri(length) if causal else True
            x = x + self.conv1d(f"{layer}.attn.c_proj", attend(*np.split(fused, 3, -1), mask))
            y = self.conv1d(f"{layer}.mlp.c_fc", self.norm(f"{layer}.ln_2", x), 12)
            y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
            x = x + self.conv1d(f"{layer}.mlp.c_proj", y)
        return self.norm("ln_f", x) @ (table if tied else self.get("lm_head.weight", VOCABULARY, WIDTH)).T

    def attention(self, layer, module, x, mask):
        parts = (self.linear(f"{layer}.attention.{module}.{part}", x) for part in ("query", "key", "value"))
        return self.linear(f"{layer}.attention.output.dense", attend(*parts, mask))

    def mlp(self, layer, x):
        return self.linear(f"{layer}.output.dense", gelu(self.linear(f"{layer}.intermediate.dense", x, 12)))

    def load(self, folder, architecture, **config):
        (folder / "config.json").write_text(json.dumps({"architectures": [architecture], **CONFIG, **config}))
        safetensors.numpy.save_file(self.weights, folder / "model.safetensors")
        return qjax.load(folder)


def gelu(x):
    return x * special.ndtr(x)


def attend(query, key, value, mask):
    q, k, v = (x.reshape(*x.shape[:2], HEADS, -1) for x in (query, key, value))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
    shares = special.softmax(np.where(mask, scores, -np.inf), axis=-1)
    return np.einsum("bhqk,bkhd->bqhd", shares, v).reshape(query.shape)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("DistilBert", "ForSequenceClassification"),
        ("DistilBert", "ForMaskedLM"),
        ("DistilBert", "Model"),
        ("Bert", "ForSequenceClassification"),
        ("Bert", "ForMaskedLM"),
        ("ViT", "ForImageClassification"),
        ("ViT", "Model"),
    ],
)
def test_an_encoder_matches_numpy(family, head, tmp_path):
    twin = Twin("" if head == "Model" else f"{family.lower()}.")
    expected = getattr(twin, family.lower())(head)
    model = twin.load(tmp_path, family + head)
    np.testing.assert_allclose(model(PIXELS) if family == "ViT" else model(IDS, MASK), expected, atol=2e-5)
    assert model.outputs == ("last_hidden_state" if head == "Model" else "logits",)


@pytest.mark.long
@pytest.mark.parametrize(("prefix", "tied"), [("transformer.", True), ("", True), ("", False)])
def test_gpt2_matches_numpy_with_padding_on_either_side(prefix, tied, tmp_path):
    twin = Twin(prefix)
    full, short = twin.gpt2(IDS[:1], tied)[0], twin.gpt2(IDS[1:, :3], tied)[0]
    model = twin.load(tmp_path, "GPT2LMHeadModel", tie_word_embeddings=tied)
    ids, mask = (np.vstack([x, np.roll(x[1], 2)]) for x in (IDS, MASK))
    logits = np.asarray(model(ids, mask))
    np.testing.assert_allclose(logits[mask == 1], np.vstack([full, short, short]), atol=2e-5)
    assert ("lm_head.weight" in model.params) != tied
    assert {"h.1.attn.c_attn.query", "h.0.mlp.c_fc", "lm_head"} <= {node.name for node in model.graph.nodes}
    with pytest.raises(qjax.QjaxError, match="7 tokens, more than the model's window of 6"):
        model(*np.ones((2, 1, WINDOW + 1), int))


def test_a_stored_head_and_is_causal_are_followed_and_so_are_other_names_for_sizes(tmp_path):
    twin = Twin()
    expected = twin.gpt2(IDS, tied=False, causal=False)
    twin.load(tmp_path, "GPT2LMHeadModel", is_causal=False)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["n_head"], config["n_layer"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    np.testing.assert_allclose(qjax.load(tmp_path)(IDS, np.ones_like(IDS)), expected, atol=2e-5)


def test_tied_weights_may_be_stored_under_the_heads_names(tmp_path):
    twin = Twin("bert.")
    expected, weights = twin.bert("ForMaskedLM"), twin.weights
    weights["cls.predictions.decoder.weight"] = weights.pop("bert.embeddings.word_embeddings.weight")
    weights["cls.predictions.decoder.bias"] = weights["cls.predictions.bias"]
    weights["cls.predictions.bias"] = np.zeros(VOCABULARY, np.float32)
    model = twin.load(tmp_path, "BertForMaskedLM")
    np.testing.assert_allclose(model(IDS, MASK), expected, atol=2e-5)
    assert "cls.predictions.decoder.weight" not in model.params


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "ViT"])
@pytest.mark.parametrize("config", [{"is_causal": True}, {"head_dim": 2}, {"pruned_heads": {"0": [1]}}])
def test_an_encoder_refuses_settings_that_it_would_ignore(family, config, tmp_path):
    twin = Twin()
    getattr(twin, family.lower())("Model")
    with pytest.raises(qjax.QjaxError, match=f"variant with {next(iter(config))}"):
        twin.load(tmp_path, f"{family}Model", **config)


@pytest.mark.parametrize(
    ("family", "same", "other"), [("Bert", "ernie", "roberta"), ("ViT", "deit", "vit_mae")]
)
def test_a_model_type_is_refused_only_if_it_computes_otherwise(family, same, other, tmp_path):
    twin = Twin()
    getattr(twin, family.lower())(head := "ForMaskedLM" if family == "Bert" else "Model")
    plain = twin.load(tmp_path, family + head)
    assert twin.load(tmp_path, family + head, model_type=same).graph == plain.graph
    with pytest.raises(qjax.QjaxError, match=f"variant with model_type = '{other}'"):
        twin.load(tmp_path, family + head, model_type=other)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_attention_heads": 4}, "variant with num_attention_heads"),
        ({"quantization_config": {"bits": 4}}, "variant with quantization_config"),
        ({"transformers_weights": "other.safetensors"}, "variant with transformers_weights"),
        ({"scale_attn_by_inverse_layer_idx": True}, "variant with scale_attn_by_inverse_layer_idx"),
        ({"activation_function": "mish"}, "'mish'. Supported: gelu"),
        ({"n_head": 3}, "width of 8 into 3 heads"),
        ({"n_head": 0}, "n_head in the config"),
        ({"n_layer": 1}, "no place for 12 of its weights"),
        ({"architectures": ["GPT2ForTokenClassification"]}, "Supported: .*GPT2LMHeadModel"),
    ],
)
def test_what_is_not_supported_is_named(config, message, tmp_path):
    twin = Twin()
    twin.gpt2(IDS)
    with pytest.raises(qjax.QjaxError, match=message):
        twin.load(tmp_path, "GPT2LMHeadModel", **config)


def test_vit_preprocessing_follows_its_config(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["ViTModel"]}')
    config = {"size": {"height": 4, "width": 6}, "resample": 3, "image_mean": [0.1, 0.2, 0.3]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    assert Preprocess(**preprocessing(tmp_path)) == Preprocess(
        resize=(4, 6), interpolation="bicubic", scale=1 / 255, mean=(0.1, 0.2, 0.3), std=0.5, layout="NHWC"
    )
    file = tmp_path / "preprocessor_config.json"
    file.write_text('{"image_processor_type": "DeiTImageProcessor", "size": {"shortest_edge": 240}}')
    steps = Preprocess(**preprocessing(tmp_path))
    assert (steps.resize, steps.crop, steps.interpolation) == (240, (224, 224), "bicubic")
    file.write_text('{"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224}')
    with pytest.raises(qjax.QjaxError, match="another processor"):
        preprocessing(tmp_path)
