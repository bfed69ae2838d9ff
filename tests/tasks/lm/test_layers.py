import numpy as np
import pytest
import tensorflow as tf

from lingo.core import cluster_factory, layers, py_utils, test_utils
from lingo.core.base.shapes import InputError
from lingo.core.params import ParamsError
from lingo.tasks.lm import layers as lm_layers

VOCAB = 7
IDS, TARGETS = np.random.default_rng(0).integers(VOCAB, size=(2, 5, 3))
PADDINGS = np.float32(np.arange(5)[:, None] >= [5, 3, 1])


def _Rnn(cls=lm_layers.RnnLm):
    p = cls.Params(name="lm", vocab_size=VOCAB)
    p.rnns.num_layers = 2
    p.rnns.cell_tpl.Set(num_input_nodes=4, num_output_nodes=4)
    return p


def _Transformer(cls=lm_layers.TransformerLm):
    p = cls.Params(name="lm", vocab_size=VOCAB, model_dim=4, num_trans_layers=2)
    p.trans_tpl.tr_atten_tpl.num_attention_heads = 2
    p.trans_tpl.tr_fflayer_tpl.hidden_dim = 16
    return p


both_models = pytest.mark.parametrize("make", [_Rnn, _Transformer])


def _Logits(lm, ids=IDS, paddings=None, **kwargs):
    return lm.Logits(lm.theta, ids, paddings, **kwargs).numpy()


class TransformerLmGradientTest(test_utils.TestCase):
    def testSymbolicGradientsEqualNumericOnes(self):
        p = lm_layers.TransformerLm.Params()
        p.Set(name="lm", dtype=tf.float64, vocab_size=VOCAB, model_dim=6, num_trans_layers=1)
        p.emb.Set(vocab_size=VOCAB, embedding_dim=6)
        p.trans_tpl.source_dim = 6
        p.trans_tpl.tr_atten_tpl.num_attention_heads = 2
        p.trans_tpl.tr_fflayer_tpl.hidden_dim = 4
        p.softmax.Set(input_dim=6, num_classes=VOCAB)
        with self.session(use_gpu=False, graph=tf.Graph()) as sess:
            lm = p.Instantiate()
            paddings = tf.constant(PADDINGS, tf.float64)
            labels = py_utils.NestedMap(class_weights=1 - paddings, class_ids=tf.constant(TARGETS))
            outputs, _ = lm.FPropDefaultTheta(
                inputs=tf.constant(IDS, tf.int32), paddings=paddings, labels=labels
            )
            variables = lm.vars.Flatten()
            grads = list(map(tf.convert_to_tensor, tf.gradients(outputs.avg_xent, variables)))
            tf.compat.v1.global_variables_initializer().run()
            for variable, grad in zip(variables, sess.run(grads), strict=True):
                numeric = test_utils.ComputeNumericGradient(
                    sess, outputs.avg_xent, variable, delta=1e-6
                )
                self.assertAllClose(grad, numeric, atol=1e-6, msg=variable.name)


@both_models
def test_the_loss_is_the_weighted_cross_entropy_of_its_softmax(make):
    lm, weights = make().Instantiate(), 1 - PADDINGS
    plain, _ = lm.FPropDefaultTheta(IDS, PADDINGS)
    logits = plain.last_hidden.numpy() @ lm.vars.softmax.weight_0.numpy()
    probs = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    np.testing.assert_allclose(plain.probs, probs, atol=1e-6)
    expected = np.average(-np.log((probs * np.eye(VOCAB)[TARGETS]).sum(-1)), weights=weights)
    for targets in {"class_ids": TARGETS}, {"class_probabilities": np.eye(VOCAB)[TARGETS]}:
        labels = py_utils.NestedMap(class_weights=weights, **targets)
        outputs, _ = lm.FPropDefaultTheta(IDS, PADDINGS, lm.zero_state(lm.theta, 3), labels)
        np.testing.assert_allclose(outputs.avg_xent, expected, rtol=1e-5)
    assert lm.StepOutputDimension(lm.params) == {"logits": VOCAB, "last_hidden": 4}


@both_models
def test_steps_in_a_compiled_loop_equal_the_full_pass(make):
    lm = make().Instantiate()

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int64)], autograph=False)
    def LastLogits(ids):
        def Body(t, _, state):
            outputs, state = lm.Step(lm.theta, ids[t], None, state)
            return t + 1, outputs.logits, state

        start = Body(tf.constant(0), None, lm.zero_state(lm.theta, tf.shape(ids)[1]))
        growing = tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), start)
        return tf.while_loop(lambda t, *_: t < tf.shape(ids)[0], Body, start, growing)[1]

    np.testing.assert_allclose(LastLogits(IDS), _Logits(lm)[-1], atol=1e-5)


@both_models
def test_packed_sequences_score_as_they_do_alone(make):
    lm = make().Set(packed_input=True).Instantiate()
    segment_id = np.tile([[1], [1], [2], [2], [2]], 3)
    alone = [
        _Logits(lm, ids, segment_id=np.ones_like(ids)[..., None]) for ids in np.split(IDS, [2])
    ]
    np.testing.assert_allclose(_Logits(lm, segment_id=segment_id), np.concatenate(alone), atol=1e-5)


@both_models
def test_padded_frames_need_not_hold_tokens(make):
    lm, kept = make().Instantiate(), PADDINGS == 0
    actual = _Logits(lm, np.where(kept, IDS, -1), PADDINGS)
    np.testing.assert_allclose(actual[kept], _Logits(lm)[kept], atol=1e-5)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (_Rnn, {"embedding_dropout_keep_prob": 0.5}),
        *(
            (_Transformer, {f"{x}_dropout_prob": 0.5})
            for x in ("input", "residual", "atten", "relu")
        ),
    ],
)
def test_drops_out_in_training_only(make, settings):
    plain, lm = make().Instantiate(), make().Set(**settings).Instantiate()
    expected = plain.Logits(plain.theta, IDS, None)
    assert not np.allclose(lm.Logits(plain.theta, IDS, None), expected)
    with cluster_factory.SetEval(True):
        np.testing.assert_array_equal(lm.Logits(plain.theta, IDS, None), expected)


def test_the_embedding_dropout_has_its_own_seed():
    theta = _Rnn().Instantiate().theta

    def Run(seed):
        lm = _Rnn().Set(embedding_dropout_keep_prob=0.5, embedding_dropout_seed=seed).Instantiate()
        with py_utils.GlobalStepContext(0):
            return lm.Logits(theta, IDS, None).numpy().tolist()

    assert Run(1) == Run(1) != Run(2)


@pytest.mark.parametrize(
    ("make", "bare"),
    [(_Rnn, lm_layers.RnnLmNoEmbedding), (_Transformer, lm_layers.TransformerLmNoEmbedding)],
)
def test_a_model_is_its_embedding_and_the_model_without_one(make, bare):
    lm = make().Set(emb=layers.SimpleEmbeddingLayer.Params()).Instantiate()
    actual = make(bare).Instantiate().Logits(lm.theta, lm.vars.emb.wm.numpy()[IDS], None)
    np.testing.assert_allclose(actual, _Logits(lm), atol=1e-6)


def test_a_transformer_adds_sinusoids_to_its_inputs():
    lm = _Transformer(lm_layers.TransformerLmNoEmbedding).Instantiate()
    angles = np.arange(5)[:, None, None] * [1, 1e-4]
    sinusoids = np.float32(np.concatenate([np.sin(angles), np.cos(angles)], -1))
    x = np.random.default_rng(0).standard_normal([5, 1, 4], np.float32)
    expected = x + sinusoids
    for layer in lm.trans:
        expected, _ = layer.FPropDefaultTheta(expected, None)
    np.testing.assert_allclose(lm.FPropDefaultTheta(x, None)[0].last_hidden, expected, atol=1e-5)


def test_an_rnn_goes_on_from_its_state():
    lm = _Rnn().Instantiate()
    _, state = lm.FPropDefaultTheta(IDS[:2], None)
    mixed = lm.CombineStates(state, lm.zero_state(lm.theta, 3), [True, False, True])
    expected = _Logits(lm)[2:]
    expected[:, 1] = _Logits(lm, IDS[2:])[:, 1]
    np.testing.assert_allclose(_Logits(lm, IDS[2:], state0=mixed), expected, atol=1e-6)


def test_direct_features_bypass_the_rnn():
    lm = _Rnn().Set(direct_features_dim=2).Instantiate()
    features = np.random.default_rng(0).standard_normal([3, 2], np.float32)
    outputs, _ = lm.Step(lm.theta, IDS[0], PADDINGS[0], lm.zero_state(lm.theta, 3), features)
    np.testing.assert_array_equal(outputs.last_hidden[:, 4:], features)


def test_common_params_make_a_stack_of_projected_lstms():
    p = lm_layers.RnnLm.CommonParams(VOCAB, emb_dim=3, num_layers=3, rnn_dims=4, rnn_hidden_dims=5)
    lm = p.Set(name="lm").Instantiate()
    assert [rnn.cell.wm.shape for rnn in lm.vars.rnns.rnn] == [(7, 20), (8, 20), (8, 20)]
    assert _Logits(lm).shape == (5, 3, VOCAB)


@both_models
@pytest.mark.parametrize(
    "key", ["emb.vocab_size", "emb.embedding_dim", "softmax.input_dim", "softmax.num_classes"]
)
def test_refuses_sizes_that_disagree(make, key):
    with pytest.raises(ParamsError, match=f"lm .*{key} is 9, but the model needs [47]"):
        make().Set(**{key: 9}).Instantiate()


@both_models
@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, (IDS[0], None), r"inputs must have shape \[time, batch\]"),
        ({}, (IDS, PADDINGS.T), r"paddings must have shape \[time=5, batch=3\]"),
        ({}, (IDS, None, None, TARGETS), "labels must be a NestedMap"),
        ({"packed_input": True}, (IDS, None), "needs FProp with a segment_id"),
    ],
)
def test_refuses_inputs_that_do_not_fit(make, settings, arguments, message):
    with pytest.raises(InputError, match=f"lm .*{message}"):
        make().Set(**settings).Instantiate().FPropDefaultTheta(*arguments)


def test_refuses_direct_features_that_it_would_ignore():
    with pytest.raises(InputError, match="direct_features_dim is 0"):
        _Logits(_Rnn().Instantiate(), direct_features=tf.ones([5, 3, 2]))


def test_a_transformer_refuses_a_state_that_it_would_ignore():
    lm = _Transformer().Instantiate()
    _, state = lm.Step(lm.theta, IDS[0], None, lm.zero_state(lm.theta, 3))
    with pytest.raises(InputError, match="only Step can go on"):
        _Logits(lm, state0=state)
