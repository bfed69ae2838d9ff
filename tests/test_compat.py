import pytest
import tensorflow

import lingo.compat as tf


def test_names_of_both_versions_stand_side_by_side():
    v1 = tensorflow.compat.v1
    for name in [
        "Session",
        "set_random_seed",
        "random_normal",
        "placeholder_with_default",
        "logging",
        "flags",
    ]:
        assert getattr(tf, name) is getattr(v1, name)
    assert tf.train.Saver is v1.train.Saver
    assert tf.tpu.initialize_system is v1.tpu.initialize_system
    assert tf.train.Checkpoint is tensorflow.train.Checkpoint
    assert tf.random.set_seed is tensorflow.random.set_seed
    assert tf.__version__ == tensorflow.__version__
    assert {"Session", "function"} <= set(dir(tf))


def test_where_both_have_a_name_it_is_version_2s():
    assert tf.where([True, False], [[1, 2], [3, 4]], 0).numpy().tolist() == [[1, 0], [3, 0]]
    assert tf.nn.dropout is tensorflow.nn.dropout
    assert tf.data.Dataset is tensorflow.data.Dataset


def test_tensorflow_itself_is_untouched():
    assert tf.train.Saver and tf.Session
    assert tensorflow.executing_eagerly()
    assert not hasattr(tensorflow, "Session")
    assert not hasattr(tensorflow.train, "Saver")


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match=r"has tf\.train\.Savior"):
        _ = tf.train.Savior


def test_a_graph_is_built_saved_and_run_as_in_tensorflow_1(tmp_path):
    with tf.Graph().as_default(), tf.Session() as sess:
        with tf.device(lambda op: "/cpu:0"):
            w = tf.Variable(2.0)
        x = tf.placeholder(tf.float32)
        tf.global_variables_initializer().run()
        assert sess.run(tf.gradients(w * w * x, tf.trainable_variables()), {x: 3}) == [12]
        assert tf.train.Saver().save(sess, str(tmp_path / "ckpt")) == str(tmp_path / "ckpt")
    with tf.python_io.TFRecordWriter(str(tmp_path / "records")) as writer:
        writer.write(b"one")
    assert [r.numpy() for r in tf.data.TFRecordDataset(str(tmp_path / "records"))] == [b"one"]
