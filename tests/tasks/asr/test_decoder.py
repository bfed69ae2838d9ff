import collections
import itertools

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from lingo.core import cluster_factory
from lingo.core.py_utils import NestedMap, WeightInit
from lingo.tasks.asr.decoder import CtcDecoder, Speller

ENCODED = NestedMap(
    features=tf.constant(np.random.default_rng(0).normal(size=[3, 3, 4]), tf.float32),
    paddings=tf.constant([[0.0, 0, 0], [0, 0, 1], [0, 1, 1]]),
)


def Collapsed(path, blank=2):
    return [label for label, _ in itertools.groupby(path) if label != blank]


@pytest.fixture
def ctc():
    decoder = CtcDecoder.Params(name="ctc", input_dim=4, vocab_size=2, beam_size=1).Instantiate()
    logits = ENCODED.features.numpy() @ decoder.vars.output.w.numpy()
    log_probs = scipy.special.log_softmax(logits.reshape(3, 6, 3) + np.log([1, 1, 4]), 2)
    return decoder, [row[:length] for row, length in zip(log_probs, [6, 4, 2], strict=True)]


def test_the_ctc_loss_sums_over_every_path(ctc):
    decoder, rows = ctc
    texts, expected = [[0, 0, 1], [1, 0], [1]], []
    for row, text in zip(rows, texts, strict=True):
        paths = [x for x in itertools.product(range(3), repeat=len(row)) if Collapsed(x) == text]
        expected.append(-scipy.special.logsumexp([row[range(len(row)), x].sum() for x in paths]))
    labels = tf.ragged.constant(texts).to_tensor(), tf.constant([3, 2, 1])
    np.testing.assert_allclose(decoder.FPropDefaultTheta(ENCODED, *labels)[0], expected, rtol=1e-5)
    compiled = tf.function(decoder.FPropDefaultTheta, jit_compile=True, autograph=False)
    np.testing.assert_allclose(compiled(ENCODED, *labels)[0], expected, rtol=1e-5)


def test_more_outputs_a_frame_need_fewer_frames():
    p = CtcDecoder.Params(name="ctc", input_dim=4, vocab_size=2, outputs_per_frame=3)
    decoder = p.Instantiate()
    logits, lengths = decoder.Logits(decoder.theta, ENCODED)
    assert (logits.shape, lengths.numpy().tolist()) == ([3, 9, 3], [9, 6, 3])
    assert [decoder.FramesNeeded(x) for x in ([0, 1, 0], [0, 0, 1])] == [1, 2]


def test_the_spellers_steps_give_its_full_pass():
    speller = Speller.Params(name="speller", input_dim=4, vocab_size=5).Instantiate()
    with cluster_factory.SetEval(True):
        pair = speller.FPropByStep(speller.theta, ENCODED, tf.constant([[3, 4]] * 3), None)
    assert pair[0].shape == [3, 3, 5]
    np.testing.assert_allclose(*pair, atol=1e-6)


def test_ctc_decodes_the_likeliest_path(ctc):
    decoder, rows = ctc
    found = decoder.Decode(decoder.theta, ENCODED).Transform(np.asarray)
    for n, row in enumerate(rows):
        assert found.ids[n, : found.lengths[n]].tolist() == Collapsed(row.argmax(1))
        assert found.log_probs[n] == pytest.approx(row.max(1).sum(), rel=1e-5)


def test_a_wide_beam_finds_the_likeliest_text(ctc):
    decoder = ctc[0].params.Copy().Set(beam_size=128).Instantiate()
    found = decoder.Decode(ctc[0].theta, ENCODED).Transform(np.asarray)
    for n, row in enumerate(ctc[1]):
        texts = collections.Counter()
        for path in itertools.product(range(3), repeat=len(row)):
            texts[tuple(Collapsed(path))] += np.exp(row[range(len(row)), path].sum())
        [(text, probability)] = texts.most_common(1)
        assert tuple(found.ids[n, : found.lengths[n]]) == text
        assert found.log_probs[n] == pytest.approx(np.log(probability), rel=1e-4)


def test_the_confidence_in_a_path_is_that_of_its_text(ctc):
    decoder, rows = ctc
    found = decoder.Decode(decoder.theta, ENCODED)
    confidences = np.exp(decoder.LogConfidence(decoder.theta, ENCODED, found))
    for row, confidence in zip(rows, confidences, strict=True):
        paths = itertools.product(range(3), repeat=len(row))
        alike = [path for path in paths if Collapsed(path) == Collapsed(row.argmax(1))]
        expected = sum(np.exp(row[range(len(row)), path].sum()) for path in alike)
        assert confidence == pytest.approx(expected, rel=1e-4)


def test_a_repeated_label_needs_a_blank_between(ctc):
    texts = [[], [0, 1], [0, 0], [0, 1, 1], [1, 1, 1]]
    assert [ctc[0].FramesNeeded(text) for text in texts] == [1, 1, 2, 2, 3]
    labels = tf.ragged.constant(texts, tf.int32)
    found = ctc[0].FramesNeededByBatch(labels.to_tensor(), tf.cast(labels.row_lengths(), tf.int32))
    assert found.numpy().tolist() == [1, 1, 2, 2, 3]


def Spell(**settings):
    p = Speller.Params(name="speller", input_dim=4, vocab_size=5, is_eval=True, **settings)
    p.Set(embedding_dim=3, rnn_dim=4, atten_dim=3, params_init=WeightInit.Gaussian(1.0))
    return p.Instantiate()


def test_the_beams_scores_are_those_of_the_full_pass():
    speller = Spell()
    speller.vars.output.b.assign([0, 0, -99, 0, 0])  # No text ends before its limit.
    found = speller.Decode(speller.theta, ENCODED)
    assert found.lengths.numpy().tolist() == [10, 8, 6]
    assert found.truncated.numpy().all()
    for row, length in enumerate(found.lengths):
        # The full pass always scores an end, for which the last token stands in.
        scorer = Spell(label_smoothing=0.0, eos_id=int(found.ids[row, length - 1]))
        losses, tokens = scorer.FProp(speller.theta, ENCODED, found.ids, found.lengths - 1)
        np.testing.assert_allclose(losses[row], -found.log_probs[row], rtol=1e-4)
        assert tokens[row] == length


def test_a_text_that_ends_is_not_truncated():
    speller = Spell()
    speller.vars.output.b.assign([0, 0, 99, 0, 0])
    assert not speller.Decode(speller.theta, ENCODED).truncated.numpy().any()


def test_a_blank_transcript_teaches_blanks(ctc):
    decoder, rows = ctc
    blank = tf.zeros([3, 0], tf.int32), tf.zeros([3], tf.int32)
    losses, tokens = decoder.FPropDefaultTheta(ENCODED, *blank)
    np.testing.assert_allclose(losses, [-row[:, 2].sum() for row in rows], rtol=1e-5)
    assert tokens.numpy().tolist() == [1, 1, 1]


def test_label_smoothing_does_not_count_as_doubt():
    speller = Spell(label_smoothing=0.25)  # The target of a right token is 0.75 + 0.25 / 5.
    log_probs = np.log([0.8, 0.8**4, 0.8**3 * 0.4], dtype=np.float32)
    found = NestedMap(lengths=tf.constant([0, 3, 3]), log_probs=tf.constant(log_probs))
    confidences = np.exp(speller.LogConfidence(speller.theta, ENCODED, found))
    np.testing.assert_allclose(confidences, [1, 1, 0.5], rtol=1e-5)


def test_label_smoothing():
    speller, logits = Spell(label_smoothing=0.25), np.array([1.0, 0, 2, 3, 5])
    speller.vars.output.w.assign(np.zeros([8, 5]))
    speller.vars.output.b.assign(logits)
    each = -(0.75 * np.eye(5) + 0.05) @ scipy.special.log_softmax(logits)
    losses, _ = speller.FPropDefaultTheta(
        ENCODED, tf.constant([[3, 4]] * 3), tf.constant([2, 1, 0])
    )
    np.testing.assert_allclose(losses, [each[[3, 4, 2]].sum(), each[[3, 2]].sum(), each[2]], 1e-5)
