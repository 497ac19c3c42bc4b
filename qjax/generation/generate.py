"""`generate`: checks the prompts, and chooses each next token."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np

from qjax import sharding
from qjax.adapters import Adapted
from qjax.analysis.output_kinds import kind_of
from qjax.devices import check_devices
from qjax.errors import QjaxError, blaming, warn
from qjax.generation.decoder import Decoder, Signature, calls
from qjax.importers.hub.transformer import IDS, MASK
from qjax.progress import track
from qjax.readings.integer import IntegerModel
from qjax.readings.lowering import lower
from qjax.readings.reading import Reading, real_array
from qjax.readings.simulated import SimulatedModel


def generate(
    model: Reading,
    ids: Any,
    max_new_tokens: int,
    *,
    attention_mask: Any = None,
    stop: int | Iterable[int] = (),
    pad: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    seed: int = 0,
    cache: bool = True,
    return_logits: bool = False,
) -> Any:
    """Continues prompts with a decoder, one token at a time.

    Args:
        model: A decoder in any reading.
        ids: Token ids `[batch, prompt]`, prompts of any lengths in a list, or a tokenizer's dict. One prompt
            `[prompt]` gives a result with no batch axis either.
        max_new_tokens: The most tokens to add to each prompt.
        attention_mask: `[batch, prompt]`, with 0 at padding, which must be on the left.
        stop: Tokens that end a row. The result is shorter if all rows end early.
        pad: Fills rows before a short prompt and after their end. By default it is the first of `stop`, or 0.
        temperature: Samples from the softmax of the logits divided by this. At 0, or with neither this nor
            `top_k`, the most likely token is taken.
        top_k: Samples from this many of the highest logits.
        seed: Fixes the sampling.
        cache: Whether to keep the keys and values of earlier tokens, or compute them anew in each step.
        return_logits: Whether to return the logits too.

    Returns:
        The prompts followed by their new tokens, `[batch, prompt + new]`. With `return_logits`, a pair of
        those and the logits `[batch, new, vocabulary]`, which are codes if the model returns codes.
    """
    if not isinstance(model, Reading):
        raise QjaxError(f"generate takes a qjax model, not {type(model).__name__}. See qjax.load.")
    _check_options(max_new_tokens, temperature, top_k, seed)
    stops = _whole([] if stop is None else list(stop) if isinstance(stop, Iterable) else stop, "stop").ravel()
    pad = int(_whole(pad, "pad")) if pad is not None else int(stops[0]) if stops.size else 0
    prompts, real, is_lone = _prompts(ids, attention_mask, pad)
    model = model.lower() if isinstance(model, Adapted) else model
    gives_codes = isinstance(model, IntegerModel) and not model.plan.preserve_type
    if isinstance(model, SimulatedModel) and model.plan.exact:
        with suppress(QjaxError):  # The same bits, and the weights are rounded once and not for each token.
            model = lower(model)

    signature, (count, prompt) = Signature.of(model), prompts.shape
    batch, total = model.graph.fixed_batch or count, prompt + max_new_tokens
    with blaming(f"A prompt of {prompt} tokens and {max_new_tokens} new ones do not fit"):
        length = signature.capacity(batch, max(total, 2))
    vocabulary = signature.vocabulary(batch, length)
    for what, given in {"The prompt": prompts[real], "stop": stops}.items():
        if (outside := given[(given < 0) | (given >= vocabulary)]).size:
            raise QjaxError(f"{what} has the id {outside[0]}, but the model knows 0 to {vocabulary - 1}.")
    sharding.check_outside_mesh(model)
    check_devices(model := sharding.automatic(model))
    parts = [
        (rows, skipped, Decoder(model, signature, real[rows, skipped:], max(total - skipped, 2)))
        for rows, skipped in calls(signature, real, length)
    ]
    if obstacle := next(filter(None, (decoder.obstacle for _, _, decoder in parts)), None):
        _warn_of(obstacle, cache, signature.length)

    is_softmax = kind_of(model.graph, signature.output) == "probabilities"
    temperature = float(top_k is not None) if temperature is None else temperature
    _, places = np.unique(np.concatenate([rows for rows, _, _ in parts]), return_index=True)
    random, ended, logits = np.random.default_rng(seed), np.zeros(count, bool), []
    is_stop = np.isin(np.arange(vocabulary), stops)
    tokens = np.pad(prompts, ((0, 0), (0, max_new_tokens)))
    for end in track(range(prompt, total), "Generating", max_new_tokens):
        greedy = 0 if temperature or ended.any() else total - end - 1
        found = [
            own.with_cache(tokens[rows, skipped:end], greedy, is_stop)
            if cache and not obstacle
            else own.without_cache(tokens[rows, skipped:end])
            for rows, skipped, own in parts
        ]
        stored, scores = (np.concatenate(side)[places] for side in zip(*jax.device_get(found), strict=True))
        if np.isnan(scores[~ended]).any():
            raise QjaxError(f"The model's output {signature.output!r} is NaN after {end} tokens.")
        logits += [stored if gives_codes else scores] * return_logits
        with np.errstate(divide="ignore"):
            scores = np.log(scores) if is_softmax and temperature else scores
        chosen = _choose(scores, temperature, top_k, random)
        tokens[:, end] = np.where(ended, pad, chosen)
        if (ended := ended | is_stop[chosen]).all():
            tokens = tokens[:, : end + 1]
            break
    row = 0 if is_lone else slice(None)
    if not return_logits:
        return tokens[row]
    return tokens[row], (np.stack(logits, 1) if logits else np.zeros((count, 0, vocabulary), np.float32))[row]


def _choose(logits: np.ndarray, temperature: float, top_k: int | None, random: np.random.Generator) -> Any:
    """The largest logit after adding Gumbel noise is a sample from their softmax."""
    if not temperature:
        return logits.argmax(-1)
    noisy = logits.astype(np.float64) / temperature + random.gumbel(size=logits.shape)
    if top_k is not None:  # Codes often tie. The first of equals wins, as in argmax.
        np.put_along_axis(noisy, np.argsort(-logits, axis=-1, kind="stable")[:, top_k:], -np.inf, -1)
    return noisy.argmax(-1)


def _warn_of(obstacle: str, cache: bool, length: int | None) -> None:
    if length:
        warn(
            f"The model runs without a cache, since {obstacle}. Its input is filled up to {length} tokens "
            "with zeros, which change the result unless the model is causal."
        )
    elif cache:
        warn(
            f"The model runs without a cache, since {obstacle}. Each token compiles and runs it anew. "
            "Pass cache=False to accept that."
        )


def _check_options(max_new_tokens: Any, temperature: Any, top_k: Any, seed: Any) -> None:
    counts = {"max_new_tokens": (max_new_tokens, 0), "top_k": (1 if top_k is None else top_k, 1)}
    for name, (value, least) in (counts | {"seed": (seed, 0)}).items():
        if not isinstance(value, Integral) or isinstance(value, bool) or value < least:
            raise QjaxError(f"{name} must be a whole number from {least}, not {value!r:.60}.")
    if temperature is not None and not (isinstance(temperature, Real) and 0 <= float(temperature) < math.inf):
        raise QjaxError(f"temperature must be a finite number from 0, not {temperature!r:.60}.")


def _whole(value: Any, what: str) -> np.ndarray:
    array = real_array(value, what)
    if (array.size and array.dtype.kind not in "iu") or (array != array.astype(np.int32)).any():
        raise QjaxError(f"{what} must hold token ids, which are whole numbers, not {value!r:.60}.")
    return array.astype(np.int32)


def _prompts(ids: Any, mask: Any, pad: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """The ids `[batch, length]`, which of them are real, and whether they came as one prompt."""
    if isinstance(ids, Mapping) and IDS in ids:
        ids, mask = ids[IDS], ids.get(MASK) if mask is None else mask
    is_list = isinstance(ids, list | tuple) and len(ids) > 0 and all(isinstance(x, Iterable) for x in ids)
    is_lone = not is_list and _whole(ids, "ids").ndim < 2
    rows = [_whole(row, "ids") for row in ([ids] if is_lone else ids)]
    if not rows or any(row.ndim != 1 or not row.size for row in rows):
        raise QjaxError("ids must be a prompt of at least one token, or several: [batch, length].")
    masks = [np.ones(len(row), bool) for row in rows]
    if mask is not None:
        masks = [real_array(row, MASK) for row in ([mask] if is_lone or not np.iterable(mask) else mask)]
    if [row.shape for row in masks] != [row.shape for row in rows]:
        raise QjaxError(f"{MASK} must have the shape of ids.")
    longest = max(map(len, rows))
    prompts, real = (
        np.stack([np.pad(row, (longest - len(row), 0), constant_values=fill) for row in side])
        for side, fill in ((rows, pad), (masks, 0))
    )
    if not np.isin(real, (0, 1)).all() or not real[:, -1].all() or (real[:, :-1] > real[:, 1:]).any():
        raise QjaxError(f"Each row of {MASK} must be zeros and then ones. Pad the prompts on the left.")
    return prompts, real != 0, is_lone
