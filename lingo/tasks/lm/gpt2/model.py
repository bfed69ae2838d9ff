"""GPT-2 in lingo's layers, and where each of Hugging Face's weights goes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base.initializers import WeightInit
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.layers.attention.batch_major import TransformerLayer
from lingo.core.layers.embedding import SimpleEmbeddingLayer
from lingo.core.layers.layer_norm import LayerNorm
from lingo.core.layers.softmax import SimpleFullSoftmax
from lingo.core.model.task import Subgraphs
from lingo.core.params import assets
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError
from lingo.tasks.lm.gpt2 import files
from lingo.tasks.lm.gpt2.tokenizer import Gpt2Tokenizer
from lingo.tasks.lm.inference import Continuer
from lingo.tasks.lm.layers import DecoderLm
from lingo.tasks.lm.model import LanguageModel

__all__ = ["Gpt2"]

_log = logging.getLogger(__name__)
_LAYER = "stack.transformer_layer_params_tpl"
_Convert = Callable[[np.ndarray], np.ndarray]


def Network() -> DecoderLm.Params:
    """The smallest GPT-2: learned positions, norms first, and the embedding as the softmax."""
    norm = LayerNorm.Params(direct_scale=True)
    layer = TransformerLayer.Params()
    layer.tr_atten_tpl.Set(ln_tpl=norm.Copy())
    layer.tr_fflayer_tpl.Set(ln_tpl=norm.Copy())
    layer.tr_atten_tpl.atten_tpl.Set(enable_qkv_proj_in_onestep=True, enable_per_dim_scale=False)
    p = DecoderLm.Params(emb=None, position_emb=SimpleEmbeddingLayer.Params())
    p.params_init = WeightInit.Gaussian(0.02)
    p.stack.Set(transformer_layer_params_tpl=layer, final_layer_norm=True, layernorm_tpl=norm)
    p.softmax = SimpleFullSoftmax.Params(use_num_classes_major_weight=True, use_bias=False)
    return p.Set(**Settings(files.Config()))


def Settings(config: files.Config) -> dict[str, Any]:
    """What makes `Network` the model that `config` describes."""
    norms = [
        "stack.layernorm_tpl",
        f"{_LAYER}.tr_atten_tpl.ln_tpl",
        f"{_LAYER}.tr_fflayer_tpl.ln_tpl",
    ]
    return {
        "vocab_size": config.vocab_size,
        "context": config.n_positions,
        "stack.num_layers": config.n_layer,
        "stack.mdl_dim": config.n_embd,
        "stack.hidden_dim": config.n_inner,
        "stack.num_atten_heads": config.n_head,
        f"{_LAYER}.tr_fflayer_tpl.activation": config.activation,
        **{f"{norm}.epsilon": config.layer_norm_epsilon for norm in norms},
    }


class Gpt2(LanguageModel):
    """A language model that starts from the weights of a GPT-2."""

    class Params(LanguageModel.Params):
        pretrained: str = "openai-community/gpt2"
        """A folder as `save_pretrained` writes it, or the name of a model on Hugging Face's hub."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self._source = self.params.pretrained

    def PretrainedWeights(self) -> dict[str, np.ndarray]:
        folder = files.Find(self._source)
        self._CheckPublishedTokens(folder)
        tensors, weights = files.ReadTensors(folder), {}
        names = {weight.variable.ref(): weight.name for weight in self.lm.Weights()}
        for key, variable, shape, convert in _Places(self.lm):
            found = tensors.pop(key, None)
            if found is None or list(found.shape) != shape:
                state = "missing" if found is None else list(found.shape)
                raise DataError(
                    f"The weights in {folder} do not fit the model: {key} is {state}, and should "
                    f"be {shape}. Check its config.json, and any override of task.lm."
                )
            weights[names[variable.ref()]] = convert(found).reshape(variable.shape)
        if tensors:
            raise DataError(
                f"The weights in {folder} do not fit the model, which has no {min(tensors)}. Check "
                "its config.json, and any override of task.lm."
            )
        _log.info("Read the weights of %s.", self._source)
        return weights

    def _CheckPublishedTokens(self, folder: Path) -> None:
        """Refuses a tokenizer whose ids stand for other tokens than those of the weights."""
        if not (tokens := self._TokenNames()) or not files.HasTokenizer(folder):
            return
        file = assets.Put("tokenizer.json", files.ReadTokenizer(folder))
        published = Gpt2Tokenizer.Params(tokenizer_json=file).Instantiate().TokenNames()
        for token_id, (ours, theirs) in enumerate(zip(tokens, published, strict=False)):
            if ours != theirs:
                raise DataError(
                    f"The weights in {folder} were trained with other tokens: id {token_id} is "
                    f"{ours} in input.tokenizer, but {theirs} in theirs. Leave input.tokenizer as "
                    "it is, or warm start from a run of this model, which matches tokens by name."
                )

    def CheckData(self, generator: BaseInputGenerator) -> None:
        self._CheckVocabulary(generator)  # Missing files are named before missing text.
        super().CheckData(generator)

    def Inference(self) -> Subgraphs:
        self._CheckVocabulary(self.input_generator)
        return super().Inference()

    def CreatePredictHandler(self) -> Continuer:
        self._CheckVocabulary(self.input_generator)
        return super().CreatePredictHandler()

    def _CheckVocabulary(self, generator: BaseInputGenerator) -> None:
        """Without its files the model can be inspected, but has no vocabulary to run with."""
        tokenizer = generator.params.Get("tokenizer")
        if "tokenizer_json" in tokenizer and not tokenizer.tokenizer_json:
            files.Find(self._source)
        super()._CheckVocabulary(generator)


def _Places(lm: DecoderLm) -> Iterator[tuple[str, tf.Variable, list[int], _Convert]]:
    """For each of Hugging Face's weights: its name, our variable, its shape and its conversion."""
    own, heads = lm.vars, lm.params.stack.num_atten_heads
    dim = lm.params.stack.mdl_dim

    def ByHead(x: np.ndarray) -> np.ndarray:
        """Theirs has all queries, then keys, then values. Ours has the three of each head."""
        return x.reshape(*x.shape[:-1], 3, heads, -1).swapaxes(-2, -3)

    alike = {"wte.weight": own.softmax.weight_0, "wpe.weight": own.position_emb.wm}
    alike |= _Pair("ln_f", own.stack.final_ln, "scale", "bias")
    for i, layer in enumerate(own.stack.x_layers):
        atten, (up, down) = layer.self_atten.atten, layer.fflayer.fflayer.fc
        yield f"h.{i}.attn.c_attn.weight", atten.qkv.w, [dim, 3 * dim], ByHead
        yield f"h.{i}.attn.c_attn.bias", atten.qkv.b, [3 * dim], ByHead
        yield f"h.{i}.attn.c_proj.weight", atten.post.w, [dim, dim], np.transpose
        alike[f"h.{i}.attn.c_proj.bias"] = atten.post.b
        alike |= _Pair(f"h.{i}.ln_1", layer.self_atten.layer_norm, "scale", "bias")
        alike |= _Pair(f"h.{i}.ln_2", layer.fflayer.layer_norm, "scale", "bias")
        alike |= _Pair(f"h.{i}.mlp.c_fc", up, "w", "b") | _Pair(f"h.{i}.mlp.c_proj", down, "w", "b")
    for name, variable in alike.items():
        yield name, variable, variable.shape.as_list(), np.asarray


def _Pair(name: str, own: NestedMap, weight: str, bias: str) -> dict[str, tf.Variable]:
    return {f"{name}.weight": own[weight], f"{name}.bias": own[bias]}
