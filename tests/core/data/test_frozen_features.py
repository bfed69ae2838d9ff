"""Features are computed once, go on after a kill, and never stand in for other ones."""

import contextlib
import types

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import layers
from lingo.core.data.catalogue import cache, frozen_features

INPUTS = np.random.default_rng(0).normal(size=[11, 3]).astype(np.float32)
EVERY_ROW = np.arange(len(INPUTS))


class Examples(types.SimpleNamespace):
    def __len__(self):
        return len(INPUTS)


class Frozen:
    """A dense layer, which notes where each pass over the inputs starts."""

    def __init__(self, activation="NONE"):
        p = layers.FCLayer.Params(name="fc", input_dim=3, output_dim=2, activation=activation)
        self.layer, self.starts = p.Instantiate(), []
        spec = tf.TensorSpec([3])
        self._features = frozen_features.FrozenFeatures([self.layer], self._Compute, spec)

    def _Compute(self, inputs):
        return self.layer.FPropDefaultTheta(inputs)

    def Rows(self, digest="one set", key=(), fails_at=-1):
        def Load(index):
            with tf.control_dependencies([tf.debugging.assert_none_equal(index, fails_at)]):
                return tf.gather(INPUTS, index)

        def Inputs(start):
            self.starts.append(start)
            return tf.data.Dataset.range(start, len(INPUTS), output_type=tf.int32).map(Load)

        return self._features.Of(Examples(digest=digest), key, Inputs)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def test_they_are_computed_once_and_read_in_any_order():
    frozen, indices = Frozen(), np.array([10, 0, 3, 10])
    expected = INPUTS[indices] @ frozen.layer.vars.w.numpy()
    for _ in range(2):
        np.testing.assert_allclose(frozen.Rows().Read(indices), expected, rtol=1e-5, atol=1e-6)
    assert frozen.starts == [0]


def test_a_pass_that_was_cut_off_goes_on_to_the_same_bits(monkeypatch):
    monkeypatch.setattr(cache, "_COMMIT_SECONDS", 0)
    frozen = Frozen()
    whole = frozen.Rows(key="unbroken").Read(EVERY_ROW)
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        frozen.Rows(fails_at=9)
    assert frozen.Rows().Read(EVERY_ROW).tobytes() == whole.tobytes()
    assert frozen.starts == [0, 0, 8]


@pytest.mark.parametrize("name", ["rows", "counts.json"])
def test_a_damaged_entry_is_made_anew(name, folder):
    frozen = Frozen()
    whole = frozen.Rows().Read(EVERY_ROW)
    (path,) = folder.rglob(name)
    path.write_bytes(b"xyz")
    assert frozen.Rows().Read(EVERY_ROW).tobytes() == whole.tobytes()


def test_other_examples_reading_weights_or_params_get_their_own():
    frozen, other = Frozen(), Frozen("RELU")
    other.layer.vars.w.assign(frozen.layer.vars.w)
    before = frozen.Rows().Read(EVERY_ROW)
    np.testing.assert_array_equal(other.Rows().Read(EVERY_ROW), np.maximum(before, 0))
    frozen.Rows(digest="another set")
    frozen.Rows(key="read otherwise")
    frozen.layer.vars.b.assign([1, 1])
    np.testing.assert_allclose(frozen.Rows().Read(EVERY_ROW), before + 1, atol=1e-6)
    assert frozen.starts == [0] * 4


def test_a_set_that_is_too_large_is_not_stored(monkeypatch, folder):
    monkeypatch.setattr(frozen_features, "MAX_BYTES", len(INPUTS) * 2 * 4 - 1)
    assert Frozen().Rows() is None and not list(folder.rglob("rows"))
