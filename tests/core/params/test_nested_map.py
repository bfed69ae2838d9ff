import copy
import pickle

import pytest
import tensorflow as tf

from lingo.core import py_utils
from lingo.core.params.nested_map import NestedMap


def Sample():
    return NestedMap(z=1, a=[NestedMap(b=2), 3], pair=(4, 5), plain={"x-y": 6}, empty=[])


def test_leaves_come_in_sorted_order_and_a_tuple_is_one():
    items = [("a[0].b", 2), ("a[1]", 3), ("pair", (4, 5)), ("plain.x-y", 6), ("z", 1)]
    m = Sample()
    assert m.FlattenItems() == list(zip(m.Keys(), m.Flatten(), strict=True)) == items
    assert all(m.GetItem(key) == leaf and m.Has(key) for key, leaf in items)
    assert m.DebugString().split()[:2] == ["a[0].b", "2"]


def test_the_functions_of_py_utils_go_into_tuples_as_lingvos_do():
    assert py_utils.Flatten(NestedMap(a=(1, 2), b=None)) == [1, 2, None]
    assert py_utils.Pack((1, 2), [3, 4]) == (3, 4)
    assert py_utils.Transform(str, (1, 2)) == ("1", "2")


def test_pack_and_transform_keep_the_structure():
    packed = Sample().Pack("abcde")
    assert packed == {
        "a": [{"b": "a"}, "b"],
        "pair": "c",
        "plain": {"x-y": "d"},
        "z": "e",
        "empty": [],
    }
    assert packed.Transform(str.upper).a[0].b == "A"
    assert packed.TransformWithKey(lambda key, _: key).Flatten() == packed.Keys()
    assert packed.IsCompatible(Sample())
    assert not packed.IsCompatible(NestedMap(z=1))
    with pytest.raises(ValueError, match="needs 5 leaves"):
        Sample().Pack([1])


def test_filter_drops_what_it_empties():
    assert Sample().Filter(lambda leaf: leaf == 3) == {"a": [3], "empty": []}
    assert Sample().FilterKeyVal(lambda key, _: key.endswith(".b")).a[0].b == 2
    assert NestedMap(a=1).Filter(lambda _: False) == NestedMap()


def test_set_get_and_update():
    m = NestedMap()
    m.Set("a[0].b", 1)
    assert m.Update(NestedMap(a=[NestedMap(c=2), 3])) == {"a": [{"b": 1, "c": 2}, 3]}
    for key in ("b", "a[2]", "a[1].b", "a b", ""):
        assert (m.Get(key, "absent"), m.Has(key)) == ("absent", False)
    del m.a
    assert not m


def test_a_missing_attribute_lists_the_keys():
    with pytest.raises(AttributeError, match=r"It has \['paddings'\]. Did you mean paddings"):
        NestedMap(paddings=1).padding  # noqa: B018


@pytest.mark.parametrize("key", ["items", "Flatten", "a.b", "", 1])
def test_a_key_must_work_as_an_attribute(key):
    with pytest.raises(ValueError, match="cannot be a NestedMap key"):
        NestedMap({key: 1})
    with pytest.raises(ValueError, match="cannot be a NestedMap key"):
        NestedMap()[key] = 1


@pytest.mark.parametrize(
    "duplicate", [NestedMap.DeepCopy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_deep_copy_has_its_own_structure(duplicate):
    original = NestedMap.FromNestedDict({"a": [{"b": 1}]})
    duplicate(original).a[0].b = 2
    assert original.copy().a[0].b == 1


def test_it_goes_through_tensorflow():
    def Double(m):
        return NestedMap(out=NestedMap(y=2 * m.inner.x))

    m = NestedMap(inner=NestedMap(x=tf.constant([1, 2])))
    assert tf.nest.map_structure(tf.size, m).inner.x == 2
    assert tf.function(Double)(m).out.y[1] == 4
    assert [row.out.y for row in tf.data.Dataset.from_tensor_slices(m).map(Double)] == [2, 4]
    with tf.Graph().as_default(), tf.compat.v1.Session() as sess:
        assert sess.run(NestedMap(a=[NestedMap(b=tf.constant(3))])).a[0].b == 3
