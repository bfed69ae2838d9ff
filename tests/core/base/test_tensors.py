import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_layer, py_utils


@pytest.mark.parametrize("padding", [[0.0, 1.0], [0, 1], [False, True], [[0.0], [1.0]]])
def test_apply_padding_replaces_even_nan(padding):
    x = [[1.0, 2.0], [np.nan, np.inf]]
    assert py_utils.ApplyPadding(padding, x).numpy().tolist() == [[1, 2], [0, 0]]
    assert py_utils.ApplyPadding(padding, x, -1).numpy().tolist() == [[1, 2], [-1, -1]]


def test_sum_squared_takes_gradients_as_they_come():
    slices = tf.IndexedSlices(tf.constant([[3.0]]), tf.constant([1]), tf.constant([4, 1]))
    half = tf.constant([300.0], tf.float16)  # Its square overflows float16.
    assert py_utils.SumSquared([tf.constant([1.0, 2.0]), None, slices, half]).numpy() == 90014
    assert py_utils.SumSquared([]).numpy() == 0


def test_get_shape_gives_an_int_where_it_can():
    @tf.function(input_signature=[tf.TensorSpec([None, 3, 4])])
    def Batch(x):
        batch, time = py_utils.GetShape(x, 2)
        assert tf.is_tensor(batch) and isinstance(time, int)
        return batch * time

    assert Batch(tf.ones([2, 3, 4])).numpy() == 6


def test_has_shape_and_has_rank():
    x = tf.ones([2, 3])
    assert py_utils.HasRank(py_utils.HasShape(x, [-1, 3]), 2) is x
    with pytest.raises(base_layer.InputError, match=r"\[2, 3\], and \[-1, 4\] was"):
        py_utils.HasShape(x, [-1, 4])
    with pytest.raises(base_layer.InputError):
        py_utils.HasRank(x, 3)
