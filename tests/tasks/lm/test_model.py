"""LanguageModel: its metrics, and cached decoding against the full pass."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from lingo.core import base_model, cluster_factory, experts, layers
from lingo.core.nested_map import NestedMap
from lingo.core.serving import export, live_model, onnx_files
from lingo.errors import UserError
from lingo.tasks.lm import layers as lm_layers
from lingo.tasks.lm.input_generator import LmInput
from lingo.tasks.lm.model import LanguageModel
from tests.slow import SlowExcept

VOCAB = 76


def Rnn():
    p = lm_layers.RnnLm.Params(vocab_size=VOCAB, emb=None)
    p.rnns.cell_tpl.Set(num_input_nodes=4, num_output_nodes=4)
    return p


def TimeMajor():
    p = lm_layers.TransformerLm.Params(vocab_size=VOCAB, model_dim=8, num_trans_layers=1)
    p.trans_tpl.tr_atten_tpl.num_attention_heads = 2
    p.trans_tpl.tr_fflayer_tpl.hidden_dim = 8
    return p


def Rotary(**settings):
    p = lm_layers.DecoderLm.Params(vocab_size=VOCAB, context=4, **settings)
    p.stack.Set(num_layers=1, mdl_dim=8, hidden_dim=8, num_atten_heads=2)
    atten = p.stack.transformer_layer_params_tpl.tr_atten_tpl.atten_tpl
    atten.Set(rope_tpl=layers.RotaryPositionalEmbeddingLayer.Params(), enable_per_dim_scale=False)
    return p


def Learned():
    return Rotary(emb=None, position_emb=layers.SimpleEmbeddingLayer.Params())


def Task(lm, **settings):
    p = LanguageModel.Params(name="task", lm=lm, **{"input": LmInput.Params()} | settings)
    p.decode.max_steps = 4
    return p.Instantiate()


def Logits(task, ids, **options):
    return task.lm.Logits(task.theta.lm, np.int32(ids)[:, None], None, **options).numpy()[:, 0]


@pytest.mark.parametrize(
    ("network", "lengths"),
    [(Rnn, [4, 4]), (TimeMajor, [4, 4]), (Rotary, [4, 4]), (Learned, [2, 4])],
)
def test_cached_decoding_equals_the_full_pass(network, lengths):
    task, prompts = Task(network()), [[5, 6, 7], [8]]
    task.lm.softmax.vars.bias_0[2].assign(-9.0)  # So that no text ends.
    hyps = task.Generate(task.theta, [[5, 6, 7], [8, 0, 0]], [3, 1])
    assert hyps.lengths[:, 0].numpy().tolist() == lengths
    for row, prompt in enumerate(prompts):
        new = hyps.ids[row, 0, : lengths[row]].numpy().tolist()
        log_probs = special.log_softmax(Logits(task, prompt + new[:-1])[len(prompt) - 1 :], -1)
        assert log_probs.argmax(-1).tolist() == new
        np.testing.assert_allclose(hyps.log_probs[row, 0], log_probs.max(-1).sum(), atol=1e-4)


def test_beyond_the_context_a_token_sees_only_the_last_ones():
    task = Task(Rotary())
    ids = [9, 8, 7, 6, 5, 4]
    np.testing.assert_allclose(Logits(task, ids)[-1], Logits(task, ids[-4:])[-1], atol=1e-5)
    with pytest.raises(UserError, match="context of 4"):
        task.Generate(task.theta, [ids], [5])
    with pytest.raises(UserError, match=r"--prompt has 5 tokens.*context, 4"):
        task.CreatePredictHandler().ReadPrompt("abcd")
    with pytest.raises(UserError, match="6 tokens, but the context is 4"):
        Logits(Task(Learned()), ids)


def test_packed_texts_do_not_see_each_other():
    task = Task(Learned(), packed_input=True)
    both = Logits(task, [5, 6, 7, 8], segment_id=np.int32([[1], [1], [2], [2]]))
    alone = Logits(task, [7, 8], segment_id=np.int32([[1], [1]]))
    np.testing.assert_allclose(both[2:], alone, atol=1e-5)


@pytest.mark.parametrize(("fixed", "width"), [(False, 17), (True, 20)])
def test_lines_are_batched_and_scored_as_in_lingvo(tmp_path, fixed, width):
    (tmp_path / "text.txt").write_text("ab c\nhello you  there\n")
    p = LmInput.Params(file_pattern=f"text:{tmp_path}/text.txt", fixed_input_shape=fixed)
    task = Task(Rnn(), input=p.Set(bucket_batch_limit=[2], target_max_length=20))
    with cluster_factory.SetEval(True):
        task.input.Seek(0, once=True)
        batch = task.input.GetPreprocessedInputBatch()
        metrics, _ = task.FPropDefaultTheta(batch)
    assert batch.ids.shape == (2, width)
    assert batch.labels[0, :6].numpy().tolist() == [5, 6, 3, 7, 2, 2]
    assert batch.word_count.numpy().tolist() == [2, 3]
    log_probs = np.stack([special.log_softmax(Logits(task, ids), -1) for ids in batch.ids])
    is_real, labels = batch.weights.numpy() > 0, batch.labels.numpy()
    total = -np.take_along_axis(log_probs, labels[..., None], -1)[is_real].sum()
    right = (log_probs.argmax(-1) == labels)[is_real].mean()
    for name, expected in {
        "loss": (total / 22, 22),
        "log_pplx": (total / 22, 22),
        "log_pplx_per_word": (total / 7, 7),
        "fraction_of_correct_next_step_preds": (right, 22),
    }.items():
        np.testing.assert_allclose(metrics[name], expected, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("fixed", [False, True])
def test_a_held_out_text_is_scored_whole(tmp_path, fixed):
    (tmp_path / "text.txt").write_text("ab\n" + "abc " * 5 + "\n")
    p = LmInput.Params(file_pattern=f"text:{tmp_path}/text.txt", fixed_input_shape=fixed)
    task = Task(Rnn(), input=p.Set(bucket_batch_limit=[2], target_max_length=8))
    assert task.input.GetPreprocessedInputBatch().ids.shape == (2, 8)
    with cluster_factory.SetEval(True):
        task.input.Seek(0, once=True)
        batch = tf.function(task.input.GetPreprocessedInputBatch, autograph=False)()
        metrics, _ = task.FPropDefaultTheta(batch)
    assert batch.labels[1].numpy().tolist() == [5, 6, 7, 3] * 5 + [2]
    assert metrics["log_pplx"][1] == 3 + 21


def test_each_character_of_an_unspaced_script_counts_as_a_word(tmp_path):
    (tmp_path / "text.txt").write_text("我爱 New York的雪\n", "utf-8")
    p = LmInput.Params(file_pattern=f"text:{tmp_path}/text.txt", bucket_batch_limit=[1])
    batch = p.Instantiate().GetPreprocessedInputBatch()
    assert batch.word_count.numpy().tolist() == [6]


def test_only_a_continuation_that_reaches_the_limit_is_truncated():
    fetches = {
        "continuations": np.array([[b"x", b"y"], [b"z", b""]], object),
        "ended": np.array([[True, False], [False, True]]),
    }
    handler = Task(Rnn()).CreatePredictHandler()
    ended, cut = handler.Predict([*map(handler.ReadPrompt, "ab")], lambda *_, **__: fetches)
    assert "truncated" not in ended and cut["truncated"] is True
    assert (ended["others_truncated"], cut["others_truncated"]) == ([True], [False])


@pytest.mark.parametrize("network", SlowExcept([Rnn, TimeMajor, Learned], Learned))
def test_prefill_and_step_in_onnx_runtime_equal_the_full_pass(network, tmp_path):
    task = LanguageModel.Params(name="task", lm=network(), input=LmInput.Params())
    served = live_model.Serve(base_model.SingleTaskModel.Params(task))
    served.functions = {name: served.functions[name] for name in ("prefill", "step")}
    served.WriteSavedModel(tmp_path)
    loaded = export.LoadedSavedModel(tmp_path)
    paths = {name: tmp_path / f"{name}.onnx" for name in served.functions}
    for name, path in paths.items():
        onnx_files.Write(served, name, loaded.signatures[name], path, int8=False)
    run = onnx_files.Open(served, paths)
    feeds = {"ids": [[5, 6, 7], [8, 0, 0]], "lengths": [3, 1], "room": 4}
    first = run("prefill", {name: np.array(x, np.int32) for name, x in feeds.items()})
    state = {name[5:]: x for name, x in first.items() if name.startswith("next_")}
    second = run("step", {"ids": np.int32([9, 10]), **state})
    for row, ids in enumerate([[5, 6, 7, 9], [8, 10]]):
        found = [first["logits"][row], second["logits"][row]]
        np.testing.assert_allclose(found, Logits(served.model.GetTask(), ids)[-2:], atol=1e-5)


def test_a_folder_gives_prompts_from_its_tables_too():
    handler = Task(Rnn()).CreatePredictHandler()
    assert all(handler.Accepts(Path(x)) for x in ("a.txt.xz", "a.CSV", "a.json", "a.xlsx"))
    assert not any(handler.Accepts(Path(x)) for x in ("a.png", "~$a.xlsx"))


def test_prompts_are_read_from_a_table(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text('{"prompt": "ab"}\n{"text": "c"}\n')
    found = list(Task(Rnn()).CreatePredictHandler().Read(path))
    assert found == [(f"{path}:1", ("ab", [1, 5, 6])), (f"{path}:2", ("c", [1, 7]))]
    (path := tmp_path / "none.csv").write_text("prompt\n")
    with pytest.raises(UserError, match="has no rows"):
        list(Task(Rnn()).CreatePredictHandler().Read(path))


def test_the_default_subgraph_scores_each_text_with_its_end():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        task = Task(Rnn())
        subgraphs = task.Inference()
        session.run(tf.compat.v1.global_variables_initializer())

        def Run(name, **values):
            fetches, feeds = subgraphs[name]
            return session.run(fetches, {feeds[key]: x for key, x in values.items()})

        scores, logits = Run("default", text=["a\t", "abc"]), Run("logits", ids=[[1, 5, 0]])
    expected = -special.log_softmax(logits["logits"][0], -1)[range(3), [5, 0, 2]]
    np.testing.assert_allclose(scores["log_pplx_per_token"][0], [*expected, 0], atol=1e-5)
    np.testing.assert_allclose(scores["log_pplx_per_sample"][0], expected.mean(), atol=1e-5)
    assert scores["num_oovs_per_sample"].tolist() == [1, 0]
    assert scores["tokens_from_labels"].tolist() == [b"a<unk></s>", b"abc</s>"]


def test_a_vocabulary_too_large_for_the_network_is_refused():
    task = Task(Rnn().Set(vocab_size=70))
    with pytest.raises(UserError, match=r"76 ids, but lm\.vocab_size is 70"):
        task.CheckData(task.input)


def test_a_file_of_prompts_loses_only_those_that_are_too_long(tmp_path):
    handler, path, names = Task(Rotary()).CreatePredictHandler(), tmp_path / "prompts.txt", []
    path.write_text("a\nabcdef\n\nb\n")
    with pytest.raises(UserError, match="line 2: the prompt has 7 tokens"):
        names.extend(name for name, _ in handler.Read(path))
    assert names == [f"{path}:1", f"{path}:4"]
    path.write_text(" \n")
    with pytest.raises(UserError, match=r"prompts\.txt is empty"):
        list(handler.Read(path))


def test_the_experts_balance_joins_the_loss_by_its_weight():
    lm = Rotary()
    lm.stack.transformer_layer_params_tpl.tr_fflayer_tpl = (
        experts.TransformerShardedMoeLayer.Params(num_experts=2)
    )
    ids = tf.constant([[5, 6, 7]])
    batch = NestedMap(ids=ids, labels=ids + 1, weights=tf.ones([1, 3]), paddings=tf.zeros([1, 3]))
    metrics, _ = Task(lm, aux_loss_weight=0.5).Forward(batch)
    means = {name: float(value) for name, (value, _) in metrics.items()}
    assert means["moe_balance_loss"] > 0
    assert means["loss"] == pytest.approx(means["log_pplx"] + 0.5 * means["moe_balance_loss"])
