import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_layer, cluster_factory
from lingo.core.base import calls
from lingo.core.base_layer import BaseLayer, InputError
from lingo.core.hyperparams import ParamsError, Size
from lingo.core.py_utils import SKIP_LP_REGULARIZATION, NestedMap, WeightInit, WeightParams


class Scale(BaseLayer):
    class Params(BaseLayer.Params):
        dim: Size = 0

    def __init__(self, params):
        super().__init__(params)
        self.CreateVariable("w", WeightParams([params.dim], WeightInit.Constant(2)))

    def FProp(self, theta, inputs):
        return theta.w * self.CheckInput(inputs, "inputs", ["batch", ..., "dim"])


class Built(BaseLayer):
    """Builds and computes whatever a test tells it to."""

    class Params(BaseLayer.Params):
        build: object = None
        fprop: object = None

    def __init__(self, params):
        super().__init__(params)
        params.build(self)

    def FProp(self, theta, *args):
        return self.params.fprop(self, theta, *args)


class Unscoped(Built):
    _SCOPES_CHILDREN = False


def Build(build, cls=Built, **settings):
    return cls.Params(name="net", build=build).Set(**settings).Instantiate()


def Parent(child, **settings):
    return Build(
        lambda self: self.CreateChild("key", child),
        fprop=lambda self, theta, x: self.key.FProp(theta.key, x),
        **settings,
    )


def Names(layer):
    return [weight.name for weight in layer.Weights()]


LEAF = Scale.Params(dim=2).Freeze()


def test_theta_goes_by_key_and_variable_names_by_name():
    layer = Parent(Scale.Params(name="named", dim=2))
    assert [key for key, _ in layer.vars.FlattenItems()] == ["key.w"]
    assert Names(layer) == ["net/named/w/var"]
    assert layer.vars.key.w.name == "net/named/w/var:0"
    assert layer.key.path == "net/named"
    assert layer.children.key is layer.key


def test_unnamed_children_take_their_keys():
    def Children(self):
        self.CreateChild("one", LEAF)
        self.CreateChildren("many", [LEAF, LEAF.Copy().Set(name="own"), LEAF])

    layer = Build(Children)
    assert Names(layer) == [f"net/{name}/w/var" for name in ("one", "many_0", "own", "many_2")]
    assert layer.theta.many[2].w is layer.many[2].vars.w


def test_scopes_may_be_replaced_or_left_out():
    assert Names(Build(lambda self: self.CreateChild("a", LEAF, scope="b"))) == ["net/b/w/var"]
    assert Names(Build(lambda self: self.CreateChild("a", LEAF, scope=""))) == ["net/w/var"]
    assert Names(Build(lambda self: self.CreateChild("a", LEAF), Unscoped)) == ["a/w/var"]


def test_a_variable_may_stand_in_a_list():
    layer = Build(lambda self: self.CreateVariable("wm_0", WeightParams([2]), key="wm[0]"))
    assert Names(layer) == ["net/wm_0/var"]
    assert layer.theta.wm[0].shape == [2]


def test_a_shared_child_has_its_weights_once():
    def Share(self):
        self.CreateChild("first", LEAF)
        self.AddChild("second", self.first)

    layer = Build(Share)
    assert Names(layer) == ["net/first/w/var"]
    assert layer.theta.second.w is layer.theta.first.w


def test_names_in_a_graph_ignore_its_name_scope():
    with tf.Graph().as_default(), tf.name_scope("outer"):
        Parent(LEAF)
        assert [v.name for v in tf.compat.v1.trainable_variables()] == ["net/key/w/var:0"]


PARENTS = {
    "dtype": tf.float64,
    "fprop_dtype": tf.bfloat16,
    "random_seed": 1,
    "params_init": WeightInit.Uniform(0.1),
    "is_eval": True,
    "is_inference": True,
    "skip_lp_regularization": True,
}
OWN = dict(
    zip(PARENTS, [tf.float16, tf.float32, 0, WeightInit.Xavier(), False, False, False], strict=True)
)


def test_a_child_inherits_what_it_does_not_set():
    heir = Parent(LEAF, **PARENTS).key
    assert {name: heir.params.Get(name) for name in PARENTS} == PARENTS
    independent = Parent(LEAF.Copy().Set(**OWN), **PARENTS).key
    assert {name: independent.params.Get(name) for name in OWN} == OWN


def test_a_built_layer_does_not_change():
    p = Scale.Params(name="scale", dim=2)
    layer = p.Instantiate()
    p.dim = 3
    assert layer.params.dim == 2
    with pytest.raises(ParamsError, match="frozen"):
        layer.params.dim = 3
    with pytest.raises(ParamsError, match="a layer that is built"):
        layer.CreateVariable("late", WeightParams([1]))


def test_a_subclass_in_lingvos_style():
    class Shifted(Scale):
        @classmethod
        def Params(cls):
            p = super().Params()
            p.Define("shift", 1.0, "Where the bias starts.")
            p.name = "shifted"
            return p

        @base_layer.initializer
        def __init__(self, params):
            super().__init__(params)

        def _CreateLayerVariables(self):
            super()._CreateLayerVariables()
            p = self.params
            self.CreateVariable("b", WeightParams([p.dim], WeightInit.Constant(p.shift), p.dtype))

        def FProp(self, theta, inputs):
            return super().FProp(theta, inputs) + theta.b

    layer = Shifted.Params().Set(dim=1, shift=5.0).Instantiate()
    assert layer.FPropDefaultTheta([[3.0]]).numpy().tolist() == [[11.0]]
    assert Names(layer) == ["shifted/b/var", "shifted/w/var"]
    assert "shift" not in Scale.Params()


@pytest.mark.parametrize(
    ("settings", "in_training", "in_evaluation"),
    [
        ({}, False, True),
        ({"is_eval": True}, True, True),
        ({"is_eval": False}, False, False),
        ({"is_inference": True}, True, True),
    ],
)
def test_do_eval_follows_the_cluster_at_the_time_of_the_call(settings, in_training, in_evaluation):
    child = Parent(LEAF, **settings).key
    assert child.do_eval == in_training
    with cluster_factory.SetEval(True):
        assert child.do_eval == in_evaluation


def test_theta_casts_only_what_is_trained():
    def Variables(self):
        self.CreateVariable("w", WeightParams([1]))
        self.CreateVariable("mean", WeightParams([1]), trainable=False)

    layer = Build(Variables, fprop_dtype=tf.bfloat16)
    assert layer.theta.Transform(lambda x: x.dtype) == {"w": tf.bfloat16, "mean": tf.float32}
    assert layer.vars.w.dtype == tf.float32
    assert (
        Parent(LEAF, fprop_dtype=tf.bfloat16).FPropDefaultTheta(tf.ones([1, 2])).dtype
        == tf.bfloat16
    )


def test_make_theta_stands_in_for_the_variables():
    layer = Parent(LEAF)
    theta = layer.MakeTheta(lambda weight: weight.variable + 1)
    assert layer.FProp(theta, [[1, 2]]).numpy().tolist() == [[3, 6]]


def test_weights_say_whether_they_are_regularised():
    def Variables(self):
        self.CreateVariable("w", WeightParams([1]))
        self.CreateVariable("b", WeightParams([1], collections=[SKIP_LP_REGULARIZATION]))
        self.CreateChild("exempt", LEAF.Copy().Set(skip_lp_regularization=True))

    assert [w.name for w in Build(Variables).Weights() if w.regularized] == ["net/w/var"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda self: self.CreateChild("a", Scale.Params()), r"^net/a \(Scale\): .*dim is not set"),
        (lambda self: self.CreateChild("a", Scale), r"^net \(Built\): the child a needs"),
        (lambda self: self.CreateChild("a", None), "the child a needs"),
        (lambda self: [self.CreateChild("a", LEAF) for _ in "12"], "already has .* named a"),
        (lambda self: self.CreateChild("a", LEAF.Copy().Set(name="a b")), "may hold only"),
        (
            lambda self: self.CreateChildren("a", [LEAF.Copy().Set(name="same")] * 2),
            "two variables are named net/same/w",
        ),
    ],
)
def test_a_mistake_in_building_names_the_layer(build, message):
    with pytest.raises(ParamsError, match=message):
        Build(build)


def test_other_mistakes_in_building():
    class Forgetful(BaseLayer):
        def __init__(self, params):
            pass

    with pytest.raises(ParamsError, match="name is not set"):
        LEAF.Instantiate()
    with pytest.raises(TypeError, match=r"built from Scale.Params\(\)"):
        Scale({"dim": 2})
    with pytest.raises(TypeError, match=r"must call super\(\).__init__"):
        Forgetful.Params().Instantiate()
    with pytest.raises(AttributeError, match=r"Did you mean key\?"):
        _ = Parent(LEAF).keys


@pytest.mark.parametrize(
    "wrap", [lambda fn: fn, tf.function(autograph=False)], ids=["eager", "traced"]
)
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.ones([4, 3], "f"), r"must have shape \[batch, ..., dim=2\], but has \[4, 3\]"),
        (np.ones([2], "f"), r"must have shape .*, but has \[2\]"),
        (tf.ones([4, 2], tf.int32), "must be float32, but is int32"),
        (tf.ones([4, 2], tf.float64), "must be float32, but is float64"),
        (None, "must be a tensor, but is a NoneType"),
        (NestedMap(), "must be a tensor, but is a NestedMap"),
    ],
)
def test_a_wrong_input_names_the_innermost_layer(wrap, inputs, message):
    with pytest.raises(InputError, match=rf"net/key \(Scale\): inputs {message}"):
        wrap(Parent(LEAF).FPropDefaultTheta)(inputs)


def test_ids_and_paddings_are_checked():
    layer = Parent(LEAF)
    assert layer.CheckIds(np.ones([2], np.uint8), "ids", ["batch"]).dtype == tf.int32
    assert layer.CheckPaddings([True, False], "paddings", [2]).numpy().tolist() == [1.0, 0.0]
    with pytest.raises(InputError, match="ids must be int32 or int64, but is float32"):
        layer.CheckIds([1.0], "ids", ["batch"])
    with pytest.raises(InputError, match=r"\[batch=3\], but has \[2\]"):
        layer.CheckPaddings([0, 1], "paddings", [("batch", 3)])


@pytest.mark.parametrize(
    ("fprop", "kind"),
    [
        (lambda *_: 1 / 0, ZeroDivisionError),
        (lambda *_: {}["absent"], KeyError),
        (lambda *_: tf.ones([2]) + tf.ones([3]), tf.errors.InvalidArgumentError),
    ],
)
def test_any_error_keeps_its_type_and_gains_the_path(fprop, kind):
    layer = Parent(Built.Params(build=lambda _: None, fprop=fprop))
    with pytest.raises(kind, match=r"net/key \(Built\)") as caught:
        layer.FPropDefaultTheta(0)
    assert calls.FailedLayerPath(caught.value) == "net/key"


def test_an_observer_sees_each_layers_call():
    seen = []

    def Watch(call, run):
        seen.append((call.layer.path, call.method, call.args))
        return run() + 1

    with calls.Observe(Watch):
        assert Parent(LEAF).FPropDefaultTheta([[1, 2]]).numpy().tolist() == [[4, 6]]
    assert seen == [(path, "FProp", ([[1, 2]],)) for path in ("net", "net/key")]


def test_accumulators_mirror_the_tree():
    class Count(base_layer.Accumulator):
        def DefaultValue(self):
            return 0

    def Add(self, theta, amount):
        self.accumulators.count.SetValue(self.accumulators.count.GetValue() + amount)

    layer = Parent(
        Built.Params(build=lambda self: self.RegisterAccumulator("count", Count()), fprop=Add)
    )
    layer.FPropDefaultTheta(2)
    layer.FPropDefaultTheta(3)
    assert layer.GetAccumulatorValues() == {"key": {"count": 5}}
    layer.SetAccumulatorValues(NestedMap(key=NestedMap(count=9)))
    assert layer.key.GetAccumulatorValues() == {"count": 9}
    layer.accumulators.key.count.Reset()
    assert layer.GetAccumulatorValues().Flatten() == [0]


def test_a_child_that_an_attribute_of_lingos_would_hide_is_refused():
    class Parent(BaseLayer):
        def __init__(self, params):
            super().__init__(params)
            self.CreateChild(params.name, BaseLayer.Params())

        @property
        def inner(self):
            return self.children.inner

    assert Parent.Params(name="inner").Instantiate().inner.path == "inner/inner"
    with pytest.raises(ParamsError, match=r"self\.path is BaseLayer's own"):
        Parent.Params(name="path").Instantiate()


@pytest.mark.parametrize("outer", ["", "outer/"])
def test_a_variable_scope_within_a_layer_gives_the_names_that_lingvo_gave(outer):
    scope = tf.compat.v1.variable_scope

    def BuildInner(layer):
        layer.CreateVariable("plain", WeightParams([2]))
        with scope("in"):
            layer.CreateVariable("v", WeightParams([2]))

    def Build(layer):
        with scope("a"):
            layer.CreateChild("inner", Built.Params(build=BuildInner))
        with scope("b"), scope("c"), tf.name_scope("ignored"):
            layer.CreateVariable("w", WeightParams([2]))

    with tf.Graph().as_default(), scope(outer.rstrip("/")):
        layer = Built.Params(name="s", build=Build).Instantiate()
    names = ["s/b/c/w/var", "s/a/inner/plain/var", "s/a/inner/in/v/var"]
    assert [weight.name for weight in layer.Weights()] == [outer + name for name in names]
