"""Each architecture against what transformers computed for a tiny random model."""

import functools
import math

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import decoding, pretrained
from lingo.core.base import compilation
from lingo.core.pretrained import tensor_files
from lingo.errors import DataError
from lingo.tasks.lm.layers import DecoderLm
from tests.core.pretrained import tiny_models
from tests.core.pretrained.tiny_models import ABSENT


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_logits_steps_and_greedy_ids_are_those_of_transformers(name):
    lm, expected = tiny_models.Load(tiny_models.Folder(name)), tiny_models.Expected(name)
    ids = expected["ids"]
    tiny_models.AssertLogitsAgree(tiny_models.Logits(lm, ids), expected["logits"])

    step, compiled = (
        tf.function(functools.partial(lm.ExtendStep, lm.theta), autograph=False) for _ in range(2)
    )
    state = lm.Prefill(lm.theta, ids[None, :6], np.zeros([1, 6]), lm.InitStates(lm.theta, 1, 16))
    for position in range(6, len(ids)):
        token, at = tf.constant([int(ids[position])]), tf.constant([position])
        with compilation.CompilingSteps():
            compiled_logits, _ = compiled(token, state, at)
        logits, state = step(token, state, at)
        for found in (logits, compiled_logits):
            tiny_models.AssertLogitsAgree(found[0], expected["logits"][position])
    functions = compiled.get_concrete_function(token, state, at).graph.as_graph_def().library
    is_compiled = [function.attr["_XlaMustCompile"].b for function in functions.function]
    assert sum(is_compiled) == (2 if lm.params.stack.global_layers else 1)

    decoder = decoding.Decoder.Params(max_steps=12).Instantiate()
    options = {"eos_id": None, "prefill": functools.partial(lm.Prefill, lm.theta)}
    hyps = decoder.Decode(step, lm.InitStates(lm.theta, 1, 16), ids[None, :4], **options)
    np.testing.assert_array_equal(hyps.ids[0, 0], expected["greedy"])


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_the_count_of_weights_is_near_the_truth(name):
    files = tensor_files.TensorFiles(tiny_models.Folder(name))
    count = sum(math.prod(files.Shape(key)) for key in files)
    assert pretrained.Open(str(files.folder)).num_weights == pytest.approx(count, rel=0.02)


def Params(folder):
    return pretrained.Open(str(folder)).Configure(DecoderLm.Params())


LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
OF_TRANSFORMERS_4 = {
    "llama": {"rope_theta": 50, "rope_scaling": None, "head_dim": ABSENT, "mlp_bias": ABSENT},
    "llama3": {"rope_theta": 50.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "qwen2": {"layer_types": ABSENT},
    "gemma3": {
        "rope_theta": 500.0,
        "rope_local_base_freq": 20.0,
        "rope_scaling": {"type": "linear", "factor": 4.0},
        "layer_types": ABSENT,
        "sliding_window_pattern": 2,
        "tie_word_embeddings": ABSENT,
    },
}


@pytest.mark.parametrize("name", OF_TRANSFORMERS_4)
def test_the_older_spelling_of_a_config_gives_the_same_network(name, tmp_path):
    older = tiny_models.Copy(name, tmp_path, rope_parameters=ABSENT, **OF_TRANSFORMERS_4[name])
    assert Params(older) == Params(tiny_models.Folder(name))


def test_qwens_window_is_off_unless_the_config_turns_it_on(tmp_path):
    tiny_models.Copy("qwen2", tmp_path, use_sliding_window=False, layer_types=ABSENT)
    assert Params(tmp_path).stack.sliding_window is None


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("llama", {"model_type": "mamba"}, 'model_type is "mamba", but .* only gemma3_text, gpt2'),
        ("llama", {"model_type": ABSENT}, "model_type is missing"),
        ("llama", {"model_type": ["llama"]}, "model_type is"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "no quantised model"),
        ("llama", {"auto_map": {"AutoModel": "code.Model"}}, "auto_map .* never runs the code"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "architectures is"),
        ("llama", {"hidden_act": "mish"}, 'hidden_act is "mish"'),
        ("llama", {"hidden_size": ABSENT}, "hidden_size is missing"),
        ("llama", {"num_hidden_layers": "2"}, 'num_hidden_layers is "2"'),
        ("llama", {"num_hidden_layers": True}, "num_hidden_layers is true"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads is 3, but must divide"),
        ("llama", {"head_dim": 5}, "head_dim is 5"),
        ("llama", {"rms_norm_eps": math.nan}, "rms_norm_eps is NaN"),
        ("llama", {"tie_word_embeddings": "no"}, "tie_word_embeddings .* true or false"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is true"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, 'rope_scaling.type is "dynamic"'),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling .* must be an object"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling.factor is missing"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn"}}, 'rope_type is "yarn"'),
        ("qwen2", {"rope_parameters": {"mrope_section": [1]}}, "mrope_section is"),
        ("qwen2", {"use_sliding_window": False}, "layer_types .* there is no window"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types .* each of 2 layers"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types is"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping is 50"),
        ("gemma3", {"rope_parameters": {"rope_theta": 9}}, "rope_parameters.rope_theta is 9"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is"),
        ("gpt2", {"is_causal": False}, "is_causal is false"),
        ("qwen3", {"is_causal": False}, "is_causal is false"),
        ("gpt2", {"n_head": 5}, "n_head is 5, but must divide"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(tmp_path, name, fields, message):
    with pytest.raises(DataError, match=f"config.json.*{message}"):
        Params(tiny_models.Copy(name, tmp_path, **fields))


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_the_proposals_make_the_network_and_leave_training_params_alone(name):
    model = pretrained.Open(str(tiny_models.Folder(name)))
    own = {
        "softmax.chunk_size": 7,
        "stack.transformer_layer_params_tpl.tr_atten_tpl.atten_dropout_prob": 0.1,
    }
    p = pretrained.DefaultDecoder(DecoderLm.Params()).Set(**own)
    for key, value in model.ProposeNetwork("", p):
        p.Set(**{key: value})
    assert p == model.Configure(DecoderLm.Params()).Set(**own)


def test_the_check_of_steps_needs_no_cache_for_the_whole_context(tmp_path):
    lm = tiny_models.Load(tiny_models.Copy("llama", tmp_path, max_position_embeddings=2**31 - 1))
    tiny_models.AssertLogitsAgree(*lm.FPropByStep(lm.theta, tf.constant([[4] * 64, [5] * 64])))
