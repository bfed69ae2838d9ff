"""The encoder, the decoder and the search. The conformance cases hold their numbers to Lingvo's."""

import math

import numpy as np
import pytest
import sacrebleu
import tensorflow as tf

from lingo.core import cluster_factory, layers, tokenizers
from lingo.core.base.shapes import InputError
from lingo.core.params import ParamsError
from lingo.core.py_utils import NestedMap
from lingo.errors import DataError
from lingo.tasks.mt import scores
from lingo.tasks.mt.own_input import ParallelTextInput
from lingo.tasks.mt.recipe import SmallTransformer
from tests.tasks.mt import made_up

SOURCES, TARGETS = [[5, 6, 7, 2], [8, 2]], [[9, 2], [3, 4, 5, 2]]


class Tiny(SmallTransformer):
    VOCAB_SIZE, MODEL_DIM, HIDDEN_DIM, NUM_HEADS, ENCODER_LAYERS = 259, 8, 12, 2, 1


def Task(**settings):
    p = Tiny().Task().Set(**settings)
    p.input = ParallelTextInput.Params(tokenizer=tokenizers.ByteTokenizer.Params())
    return p.Instantiate()


@pytest.fixture(autouse=True)
def _evaluating():
    with cluster_factory.SetEval(True):
        yield


def Side(rows, width=4):
    """Sentences that end with the end of sequence, a row for each."""
    ids, inputs = (
        tf.ragged.constant(x).to_tensor(7, [len(rows), width])
        for x in (rows, [[1, *row[:-1]] for row in rows])
    )
    weights = tf.sequence_mask(list(map(len, rows)), width, tf.float32)
    return NestedMap(ids=inputs, labels=ids, paddings=1 - weights, weights=weights)


def Batch(sources, targets):
    src = Side(sources, max(map(len, sources)))
    src = NestedMap(ids=src.labels, paddings=src.paddings)
    return NestedMap(src=src, tgt=Side(targets, max(map(len, targets))))


def Packed(side):
    """The rows in one, with a padded step after them."""
    kept = side.paddings == 0
    side.segment_ids = tf.broadcast_to([[1], [2]], kept.shape)
    side.segment_pos = tf.broadcast_to(tf.range(4), kept.shape)
    packed = side.Transform(lambda x: tf.pad(x[kept], [[0, 1]])[None])
    return NestedMap(packed, paddings=tf.cast(packed.segment_ids == 0, tf.float32))


@pytest.mark.parametrize("per_word", [True, False])
def test_packing_changes_no_metric(per_word):
    task, batch = Task(**{"decoder.per_word_avg_loss": per_word}), Batch(SOURCES, TARGETS)
    apart, _ = task.FProp(task.theta, batch)
    packed, _ = task.FProp(task.theta, NestedMap(src=Packed(batch.src), tgt=Packed(batch.tgt)))
    assert (apart["loss"][1], apart["num_samples_in_batch"][0]) == (6 if per_word else 2, 2)
    for name, pair in apart.items():
        np.testing.assert_allclose(packed[name], pair, rtol=1e-5)


def test_a_packed_batch_needs_packed_input():
    task = Task(**{"encoder.packed_input": False})
    with pytest.raises(InputError, match="packed_input must be set"):
        task.enc.FProp(task.theta.enc, Packed(Batch(SOURCES, TARGETS).src))


@pytest.mark.parametrize("larger", [None, 1], ids=["sparse", "dense"])
def test_smoothed_loss_is_the_formula(larger):
    smoothing = layers.UniformLabelSmoother.Params(
        uncertainty=0.2, uncertainty_larger=0.5, token_id_uncertainty_larger=larger
    )
    task = Task(**{"decoder.label_smoothing": smoothing, "decoder.per_example_tensors": True})
    batch = Batch(SOURCES, TARGETS)
    log_probs = LogProbs(task, batch)
    share = np.where(batch.tgt.ids.numpy() == larger, 0.5, 0.2)[..., None]
    labels = np.where(np.eye(259)[batch.tgt.labels], 1 - share, share / 258)
    want = -((labels * log_probs).sum(-1) * batch.tgt.weights.numpy()).sum(1)
    metrics, each = task.FProp(task.theta, batch)
    np.testing.assert_allclose(each["per_sequence_loss"], want, rtol=1e-5)
    np.testing.assert_allclose(metrics["loss"][0], want.sum() / 6, rtol=1e-5)


def LogProbs(task, batch):
    x = task.ComputePredictions(task.theta, batch).softmax_input
    logits = task.dec.softmax.Logits(task.theta.dec.softmax, x)
    return tf.nn.log_softmax(logits).numpy().transpose(1, 0, 2)


def test_the_search_scores_as_the_full_pass_whatever_the_batch():
    settings = {"decode.beam_size": 3, "decode.num_hyps": 2, "decode.length_normalization": 0}
    task = Task(max_length_ratio=1, max_length_extra=1, **settings)
    sources = [*SOURCES, [2]]
    found = task.Translate(task.theta, Batch(sources, sources).src).Transform(np.array)
    assert found.topk_lens.tolist() == [[4, 4], [2, 2], [0, 0]]
    assert found.topk_truncated.tolist() == [[True, True], [True, True], [False, False]]
    for source, hyps, lens, hyp_scores in zip(
        SOURCES, found.topk_ids, found.topk_lens, found.topk_scores, strict=False
    ):
        batch = Batch([source] * 2, hyps[:, : lens[0]].tolist())
        log_probs = np.take_along_axis(LogProbs(task, batch), hyps[:, : lens[0], None], 2)
        np.testing.assert_allclose(hyp_scores, log_probs.sum((1, 2)), rtol=1e-5)
    alone = task.Translate(task.theta, Batch(SOURCES[1:], SOURCES[1:]).src)
    assert alone.topk_decoded.numpy().tolist() == found.topk_decoded[1:2].tolist()


def test_greedy_decoding_of_an_open_batch_gives_the_same():
    task = Task(max_length_ratio=1, max_length_extra=1, **{"decode.strategy": "greedy"})
    source = Batch(SOURCES, SOURCES).src.Transform(tf.convert_to_tensor)
    specs = source.Transform(lambda x: tf.TensorSpec([None] * x.shape.rank, x.dtype))
    traced = tf.function(lambda x: task.Translate(task.theta, x), [specs], autograph=False)
    np.testing.assert_array_equal(
        traced(source).topk_ids, task.Translate(task.theta, source).topk_ids
    )


def test_one_table_serves_three_ways_under_lingvos_name():
    task = Task()
    tables = [w.name for w in task.Weights() if 259 in w.variable.shape]
    assert tables == ["mt/shared_emb/softmax/weight_0/var"]
    with pytest.raises(ParamsError, match="params must be the same"):
        Task(**{"decoder.softmax.scale_sqrt_depth": False})


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"encoder.model_dim": 4}, "must equal encoder.model_dim"),
        ({"decoder.model_dim": 4}, r"source_dim \(8\) must equal model_dim"),
        ({"encoder.shared_emb": None}, r"embedding_dim \(1024\) must equal model_dim"),
    ],
)
def test_widths_must_agree(settings, fault):
    with pytest.raises(ParamsError, match=fault):
        Task(**settings)


def test_a_tokenizer_of_another_size_is_refused(tmp_path):
    tokenizer, folder = tokenizers.AsciiTokenizer.Params(), str(made_up.Write(tmp_path))
    other = ParallelTextInput.Params(tokenizer=tokenizer, data_dir=folder).Instantiate()
    with pytest.raises(DataError, match=r"has 76 tokens, but the model's tables have 259"):
        Task().CheckData(other)


@pytest.mark.parametrize(
    ("tokenizer", "precisions", "lengths"),
    [("none", [4 / 5, 3 / 4, 2 / 3, 1 / 2], (5, 6)), ("13a", [1, 4 / 5, 3 / 4, 2 / 3], (6, 7))],
)
def test_bleu_is_the_formula(tokenizer, precisions, lengths):
    bleu = scores.Scores(tokenizer)["bleu"]
    bleu.Update("a b c\nd e.", "a b c d e f.")
    brevity = math.exp(1 - lengths[1] / lengths[0])
    assert bleu.value == pytest.approx(100 * brevity * math.prod(precisions) ** 0.25)
    assert f"|tok:{tokenizer}|" in bleu.Reports()["bleu.txt"]
    assert bleu.Reports()["hypotheses.txt"] == "a b c d e.\n"


@pytest.mark.parametrize(
    ("reference", "hypothesis", "tokenizer"),
    [
        ("我的iPhone在桌子上。", "我的iPhone在椅子上。", "zh"),
        ("私は毎日東京へ行きます。", "私は毎日京都へ行きます。", "char"),
        ("나는 학교에 갑니다", "나는 학교로 갑니다", "char"),
        ("ฉันไปโรงเรียน", "เขาไปโรงเรียน", "char"),
        ("ខ្ញុំទៅសាលារៀន", "គាត់ទៅសាលារៀន", "char"),
        ("They call the city 北京 there.", "They call the town 北京 there.", "13a"),
        ("ሰላም፡ለዓለም፡ሁሉ፡ዛሬ።", "ሰላም፡ለዓለም፡ሁሉ፡ነገ።", "intl"),
        ("Я иду в школу утром.", "Я иду в школу днём.", "13a"),
    ],
)
def test_bleu_splits_words_as_the_references_need(reference, hypothesis, tokenizer):
    exact, near = (scores.Scores("13a")["bleu"] for _ in range(2))
    exact.Update(reference, reference)
    near.Update(hypothesis, reference)
    assert exact.value == pytest.approx(100)
    assert (
        near.value == sacrebleu.corpus_bleu([hypothesis], [[reference]], tokenize=tokenizer).score
    )
    assert f"|eff:no|tok:{tokenizer}|" in near.signature


def test_references_of_under_four_words_can_score_100():
    bleu = scores.Scores("13a")["bleu"]
    for text in ("Hund", "Guten Tag!"):
        bleu.Update(text, text)
    assert bleu.value == pytest.approx(100) and "|eff:yes|" in bleu.signature
