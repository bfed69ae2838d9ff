"""The two shortcuts of the beam search change no result."""

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import decoding
from lingo.core.decoding import beam_search


@pytest.mark.parametrize("size", [30, 1000, 1013])
@pytest.mark.parametrize("levels", [2, 50, 10**6])
def test_top_k_by_blocks_is_a_stable_sort(size, levels):
    values = np.random.default_rng(size).integers(levels, size=(20, size)).astype(np.float32)
    values[0], values[1, :-2] = -np.inf, -np.inf
    top, places = beam_search.TopK(tf.constant(values), 5)
    expected = np.argsort(-values, 1, kind="stable")[:, :5]
    np.testing.assert_array_equal(places, expected)
    np.testing.assert_array_equal(top, np.take_along_axis(values, expected, 1))


@pytest.mark.parametrize(
    "settings",
    [{"strategy": "beam", "beam_size": 3}, {"strategy": "sample", "temperature": 3.0}],
)
def test_dropping_finished_prompts_saves_work_and_changes_nothing(settings):
    random = np.random.default_rng(0)
    tables = tf.constant(2 * random.normal(size=(12, 7, 7)), tf.float32)  # One for each prompt.
    decoder = decoding.Decoder.Params(**settings, num_hyps=2).Instantiate()
    rows_seen = tf.Variable(0)

    def StepFor(prompts):
        own = decoder.Tile(tf.gather(tables, prompts))

        def Step(ids, state, position):
            rows_seen.assign_add(tf.size(ids))
            state = 0.5 * state + tf.gather(own, ids, batch_dims=1)
            return state, state

        return Step

    def Decode(limits, step_for):
        batch = tf.size(limits)
        start = StepFor(tf.range(batch)), tf.zeros([batch, 7]), tf.ones([batch, 1], tf.int32)
        return decoder.Decode(*start, eos_id=2, limits=limits, step_for=step_for)

    limits = tf.range(12) * 5 % 12
    expected, all_rows = Decode(limits, None), int(rows_seen)
    rows_seen.assign(0)
    spec = [tf.TensorSpec([None], tf.int32)]
    traced = tf.function(lambda x: Decode(x, StepFor), input_signature=spec, autograph=False)
    assert traced([0, 0]).ids.shape == [2, 2, 0]
    found = traced(limits)
    assert int(rows_seen) < 0.7 * all_rows
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-6, err_msg=name)
