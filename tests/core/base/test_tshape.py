import numpy as np
import pytest
import tensorflow as tf

from lingo.core.tshape import Shape


def test_a_shape_is_a_sequence_of_sizes():
    shape = Shape(np.array([2, 3, 4]))
    assert (shape.rank, shape.size, shape.num_elements(), shape[-1]) == (3, 24, 24, 4)
    assert [1] + shape[1:] + Shape([5]) == Shape([1, 3, 4, 5])  # noqa: RUF005
    assert Shape([]).size == 1
    assert len({shape, Shape([2, 3, 4])}) == 1


def test_symbols_of_one_name_are_one_and_take_values():
    shape = Shape(["batch", "time"])
    halved = Shape([shape[0], (shape[1] + 1) // 2, 4])
    assert halved.Subs({"time": 7}) == Shape(["batch", 4, 4])
    assert halved.Subs({shape[0]: 2, "time": 7}).ToTensorShape().as_list() == [2, 4, 4]


def test_each_unknown_size_is_a_symbol_of_its_own():
    shape = Shape(tf.TensorShape([None, None, 3]))
    assert shape[0] != shape[1]
    assert shape.ToTensorShape().as_list() == [None, None, 3]


def test_a_fraction_is_no_size():
    with pytest.raises(TypeError, match=r"not 2\.5"):
        Shape([2.5])
