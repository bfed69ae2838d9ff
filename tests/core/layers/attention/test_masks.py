import numpy as np
import tensorflow as tf

from lingo.core import batch_major_attention as bma


def test_causal_padding_of_a_size_known_only_at_run_time():
    padding = tf.function(bma.CausalPadding)(tf.constant(3), tf.int32)
    assert padding.numpy().tolist() == [[0, 1, 1], [0, 0, 1], [0, 0, 0]]


def test_segment_mask():
    apart = np.array([[[[0, 1], [0, 1], [1, 0]]]])
    ids = [[1, 1, 2]], [[1.0, 2.0]]
    np.testing.assert_array_equal(bma.SegmentMask(*ids, apply_dtype_min=False), apart)
    np.testing.assert_allclose(bma.SegmentMask(*ids), apart * -2.3819763e38, rtol=1e-6)
    assert np.isfinite(bma.SegmentMask(*ids, tf.float16)).all()
    assert bma.SegmentMask(None, None) is None


def test_causal_segment_mask():
    mask = bma.CausalSegmentMask([[1, 1, 2]], tf.bfloat16)
    assert mask.dtype == tf.bfloat16
    assert (mask == 0).numpy().tolist() == [[[[1, 0, 0], [1, 1, 0], [0, 0, 1]]]]
