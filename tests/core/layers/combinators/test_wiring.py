"""The combinators that only pass values around."""

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import builder_layers as b
from lingo.core import layers
from lingo.core.base_layer import InputError
from lingo.core.hyperparams import ParamsError
from lingo.core.py_utils import NestedMap
from lingo.core.tshape import Shape

LINEAR = b.LinearLayer.Params(input_dims=2, output_dims=3)
TAP = layers.FetchLayer.Params(name="tap")


def Fn(fn, name=""):
    return b.FnLayer.Params(name=name, fn=fn)


def Build(p):
    return p.Copy().Set(name="top").Instantiate()


def Run(p, *args):
    return Build(p).FPropDefaultTheta(*args)


def Graph(*sub, inputs=("x",), outputs=("y",)):
    return b.GraphLayer.Params(input_endpoints=inputs, output_endpoints=outputs, sub=list(sub))


def test_linear_and_bias_act_on_each_tensor_of_a_map():
    layer = Build(b.SequentialLayer.Params(sub=[LINEAR, b.BiasLayer.Params(name="a.b", dims=3)]))
    theta = NestedMap(sub_0=NestedMap(w=tf.ones([2, 3])), a_b=NestedMap(b=tf.range(3.0)))
    assert theta.IsCompatible(layer.theta)
    y = layer.FProp(theta, NestedMap(vector=tf.constant([1.0, 2]), rows=[tf.ones([1, 2])]))
    np.testing.assert_array_equal(y.vector, [3, 4, 5])
    np.testing.assert_array_equal(y.rows[0], [[2, 3, 4]])


def test_a_tuple_is_several_arguments_and_a_list_is_one():
    count = Fn(lambda *args: len(args))
    assert Run(b.SequentialLayer.Params(sub=[Fn(lambda x: (x, x)), count]), 1) == 2
    assert Run(b.SequentialLayer.Params(sub=[Fn(lambda x: [x, x]), count]), 1) == 1


def test_picking_and_mapping():
    assert Run(b.FirstNLayer.Params(n=2), 1, 2, 3) == (1, 2)
    assert Run(b.ArgIndexLayer.Params(idx=[2, 0, 2]), 1, 2, 3) == (3, 1, 3)
    assert Run(b.MapLayer.Params(fn=lambda m: m.a), NestedMap(a=1), None) == (1, None)


def test_flops_add_up_over_symbolic_sizes():
    back = b.LinearLayer.Params(input_dims=3, output_dims=2)
    pair = b.SequentialLayer.Params(sub=[LINEAR, b.BiasLayer.Params(dims=3), back], repeat=2)
    p = b.RepeatLayer.Params(body=pair, repeat=5)
    shape = Shape(["batch", 2])
    assert p.cls.FPropMeta(p, shape) == {"flops": 10 * 27 * shape[0], "out_shapes": (shape,)}


@pytest.mark.parametrize(
    ("p", "param"),
    [
        (Fn(abs), "fn_meta"),
        (b.MapLayer.Params(fn=abs), "fn_meta"),
        (b.ParallelLayer.Params(sub=[LINEAR], merge=sum), "merge_meta"),
    ],
)
def test_the_shapes_of_a_function_must_be_stated(p, param):
    with pytest.raises(NotImplementedError, match=f"set {param}"):
        p.cls.FPropMeta(p, Shape([2]))


def test_graph_builds_lists_and_maps_and_leaves_its_inputs_alone():
    p = Graph(
        ("in.a -> in.b, c", Fn(lambda a: (a + 1, a + 2))),
        ("[c, in.b], (k=in, lambda=[c]) -> y.all", Fn(lambda *args: args)),
        ("->y.none", Fn(lambda: 7)),
        inputs=["in"],
    )
    given = NestedMap(a=1)
    assert Run(p, given) == {"all": ([3, 2], {"k": {"a": 1, "b": 2}, "lambda": [3]}), "none": 7}
    assert given == {"a": 1}


def test_graph_names_a_layer_after_its_output():
    layer = Build(Graph(("x->y.a", LINEAR)))
    assert [weight.name for weight in layer.Weights()] == ["top/y.a_00/w/var"]


def test_fetch_keeps_activations_and_gradients():
    layer, x, ids = Build(TAP), tf.constant([1.0, 2]), tf.constant([3])
    with pytest.raises(RuntimeError, match="Run FProp first"):
        _ = layer.activation
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer.FPropDefaultTheta(NestedMap(x=x, ids=ids)).x ** 2
    assert layer.gradient == {"x": None, "ids": None}
    np.testing.assert_array_equal(tape.gradient(y, x), [2, 4])
    np.testing.assert_array_equal(layer.gradient.x, [2, 4])
    np.testing.assert_array_equal(layer.activation.x, x)


def test_branch_finds_taps_by_their_keys():
    body = b.SequentialLayer.Params(sub=[Fn(lambda x: 2 * x), TAP], repeat=3)
    p = b.BranchLayer.Params(body=body, fetches=["rep[1].tap", "rep[0].tap"])
    np.testing.assert_array_equal(Run(p, tf.constant(1.0)), [8, 4, 2])


@pytest.mark.parametrize(
    ("p", "message"),
    [
        (b.LinearLayer.Params(input_dims=2), "output_dims is not set"),
        (b.ArgIndexLayer.Params(), "idx is empty"),
        (b.ParallelLayer.Params(merge=sum), "sub is empty"),
        (b.SequentialLayer.Params(sub=[TAP, TAP]), "already has a child or variable named tap"),
        (Graph(outputs=[]), "output_endpoints is empty"),
        (Graph(("x", TAP)), "signature 'x'"),
        (Graph(("x+x->y", TAP)), "signature"),
        (Graph(("[x->y", TAP)), "signature"),
        (Graph(("z->y", TAP)), "'z->y' uses z"),
        (Graph(("x->z", TAP)), "output_endpoints uses y"),
        (Graph(("x->x", TAP)), "gives x a second value"),
        (b.BranchLayer.Params(body=Graph(("x->y", TAP)), fetches=["tip"]), r"among \['tap'\]"),
        (b.BranchLayer.Params(body=Graph(("x->y", LINEAR)), fetches=["y_00"]), "not a FetchLayer"),
        (
            b.BranchLayer.Params(body=b.RematerializationLayer.Params(body=TAP), fetches=["body"]),
            "does not keep its activations",
        ),
        (
            b.BranchLayer.Params(body=b.RepeatLayer.Params(body=TAP), fetches=["body"]),
            "does not keep its activations",
        ),
    ],
)
def test_bad_params(p, message):
    with pytest.raises(ParamsError, match=f"^top .*{message}"):
        Build(p)


@pytest.mark.parametrize(
    ("p", "args", "message"),
    [
        (LINEAR, [tf.ones([1, 5])], r"\[\.\.\., input_dims=2\], but has \[1, 5\]"),
        (b.FirstNLayer.Params(n=2), [1], "at least 2 arguments, but got 1"),
        (b.ArgIndexLayer.Params(idx=[2]), [1, 2], "at least 3 arguments, but got 2"),
        (Graph(("x->y", TAP)), [1, 2], "input_endpoints names 1 values, but got 2"),
        (Graph(("x->y,z", TAP)), [1], "names 2 values, but got 1"),
        (Graph(("x.b->y", TAP)), [NestedMap(a=1)], r"no x.b among \['x.a'\]"),
        (Graph(("x->x.a,y", Fn(lambda x: (1, 2)))), [NestedMap(a=1)], "gives x.a a second value"),
    ],
)
def test_bad_inputs(p, args, message):
    with pytest.raises(InputError, match=f"^top .*{message}"):
        Run(p, *args)
