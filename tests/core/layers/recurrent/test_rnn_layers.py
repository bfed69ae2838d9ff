import numpy as np
import pytest
import tensorflow as tf

from lingo.core import layers, py_utils, rnn_cell, rnn_layers
from lingo.core.base_layer import InputError
from lingo.core.hyperparams import ParamsError
from lingo.core.py_utils import NestedMap

X = np.random.default_rng(0).standard_normal([5, 2, 4], np.float32)
NO_PADDING = np.zeros([5, 2, 1], np.float32)


class Cumsum(rnn_cell.RNNCell):
    """A cell written as for Lingvo. It adds up the first `num_output_nodes` of its inputs."""

    def zero_state(self, theta, batch_size):
        return NestedMap(total=tf.zeros([batch_size, self.params.num_output_nodes]))

    def GetOutput(self, state):
        return state.total

    def FProp(self, theta, state0, inputs):
        total = state0.total * inputs.reset_mask if self.params.reset_cell_state else state0.total
        x = inputs.act[0][:, : self.params.num_output_nodes]
        return NestedMap(total=total + (1 - inputs.padding) * x), NestedMap()


def Cell(inputs=4, outputs=4, cls=Cumsum):
    return cls.Params(num_input_nodes=inputs, num_output_nodes=outputs)


def Lstm(inputs=4, outputs=4):
    return Cell(inputs, outputs, rnn_cell.LSTMCellSimple)


def Build(cls, **options):
    return cls.Params(name="rnn", **options).Instantiate()


def Backward(x):
    return x[::-1].cumsum(0)[::-1]


def Check(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_users_cell_runs_from_a_given_state_and_never_sees_junk():
    padding = np.float32([[0, 0], [0, 0], [0, 1], [0, 1], [1, 1]])[..., None]
    layer, state0 = Build(rnn_layers.FRNN, cell=Cell()), NestedMap(total=tf.ones([2, 4]))
    outputs, final = layer.FPropDefaultTheta(np.where(padding, np.nan, X), padding, state0)
    expected = 1 + (X * (1 - padding)).cumsum(0)
    Check(outputs[:4], expected[:4])
    Check(outputs[4], 0)
    Check(final.total, expected[-1])


def test_reverse_without_paddings():
    outputs, _ = Build(rnn_layers.FRNN, cell=Cell(), reverse=True).FPropDefaultTheta(X, None)
    Check(outputs, Backward(X))


@pytest.mark.parametrize("cls", [rnn_cell.LayerNormalizedLSTMCellSimple, rnn_cell.GRUCell])
def test_a_sequence_equals_its_steps(cls):
    layer = Build(rnn_layers.FRNN, cell=Cell(cls=cls).Set(inputs_arity=2))
    outputs, _ = layer.FPropDefaultTheta(tuple(tf.split(X, [1, 3], -1)), NO_PADDING)
    state = layer.zero_state(layer.theta, 2)
    for x, output in zip(X, outputs, strict=True):
        state, _ = layer.cell.FPropDefaultTheta(state, NestedMap(act=np.hsplit(x, 2)))
        Check(output, state.m)


def test_the_loop_holds_only_the_states_product():
    layer = Build(rnn_layers.FRNN, cell=Lstm(4, 3))
    graph = tf.function(layer.FPropDefaultTheta).get_concrete_function(X, NO_PADDING).graph
    products = [op.inputs[0].shape for op in graph.get_operations() if op.type == "MatMul"]
    assert products == [[10, 4]]
    nodes = [node for fn in graph.as_graph_def().library.function for node in fn.node_def]
    assert sum(node.op == "MatMul" for node in nodes) == 1


def test_a_subclass_that_changes_the_step_is_heeded():
    class Silent(rnn_cell.LSTMCellSimple):
        def FProp(self, theta, state0, inputs):
            state1, extras = super().FProp(theta, state0, inputs)
            return NestedMap(state1, m=0 * state1.m), extras

    outputs, final = Build(rnn_layers.FRNN, cell=Cell(cls=Silent)).FPropDefaultTheta(X, NO_PADDING)
    assert not outputs.numpy().any()
    assert final.c.numpy().all()


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (rnn_layers.BidirectionalFRNN, {"fwd": Lstm(), "bak": Cell()}),
        (rnn_layers.StackedFRNNLayerByLayer, {"cell_tpl": Lstm(), "num_layers": 2}),
        (rnn_layers.StackedBiFRNNLayerByLayer, {"cell_tpl": Cell(cls=rnn_cell.GRUCell)}),
    ],
)
def test_packed_sequences_do_not_see_each_other(cls, options):
    layer = Build(cls, packed_input=True, **options)

    def Run(x, ids):
        ids = np.tile(np.int32(ids)[:, None, None], [1, 2, 1])
        return tf.nest.flatten(layer.FPropDefaultTheta(x, None, segment_id=ids))[0]

    Check(Run(X, [1, 1, 2, 2, 2]), np.concatenate([Run(X[:2], [1, 1]), Run(X[2:], [1, 1, 1])]))


def test_bidirectional_is_forward_then_backward():
    layer = Build(rnn_layers.BidirectionalFRNN, fwd=Cell(), bak=Cell(4, 1))
    Check(layer.FPropDefaultTheta(X, NO_PADDING), np.dstack([X.cumsum(0), Backward(X[..., :1])]))


@pytest.mark.parametrize(("skip_start", "skips"), [(0, [1, 1]), (1, [0, 1]), (-1, [0, 0])])
def test_stacks_add_their_inputs_from_skip_start_on(skip_start, skips):
    options = {"num_layers": 2, "skip_start": skip_start}
    one_way = Build(rnn_layers.StackedFRNNLayerByLayer, cell_tpl=Cell(), **options)
    two_way = Build(rnn_layers.StackedBiFRNNLayerByLayer, cell_tpl=Cell(4, 2), **options)
    x = y = X
    for skip in skips:
        x = x.cumsum(0) + skip * x
        y = np.dstack([y.cumsum(0)[..., :2], Backward(y)[..., :2]]) + skip * y
    Check(one_way.FPropDefaultTheta(X, NO_PADDING)[0], x)
    Check(two_way.FPropDefaultTheta(X, NO_PADDING), y)


def test_each_layer_of_a_stack_has_its_own_dropout():
    layer = Build(
        rnn_layers.StackedFRNNLayerByLayer,
        cell_tpl=Cell(),
        num_layers=2,
        skip_start=-1,
        dropout=layers.DropoutLayer.Params(keep_prob=0.5),
    )
    with py_utils.GlobalStepContext(0):
        outputs, _ = layer.FPropDefaultTheta(tf.ones([1, 1000, 4]), None)
    assert np.mean(outputs.numpy() == 4) == pytest.approx(0.25, abs=0.03)


def test_the_widths_and_names_in_a_stack():
    def Matrices(cls, **options):
        layer = Build(cls, num_input_nodes=3, num_output_nodes=6, **options)
        return {w.name: w.variable.shape for w in layer.Weights() if "wm" in w.name}

    cells = [Lstm(0, 2), Lstm(0, 5)]
    assert Matrices(rnn_layers.StackedFRNNLayerByLayer, num_layers=3, cell_tpl=cells) == {
        "rnn_0/wm/var": [3 + 2, 8],
        "rnn_1/wm/var": [2 + 5, 20],
        "rnn_2/wm/var": [5 + 6, 24],
    }
    assert Matrices(rnn_layers.StackedBiFRNNLayerByLayer, num_layers=2, cell_tpl=cells) == {
        **{f"{way}_rnn_0/wm/var": [3 + 2, 8] for way in "fb"},
        **{f"{way}_rnn_1/wm/var": [4 + 3, 12] for way in "fb"},
    }


def test_templates_choose_the_layer_around_the_cells():
    class Mine(rnn_layers.FRNN):
        pass

    pair = rnn_layers.BidirectionalFRNN.Params(rnn=Mine.Params())
    one_way = Build(rnn_layers.StackedFRNNLayerByLayer, cell_tpl=Cell(), rnn_tpl=Mine.Params())
    two_way = Build(rnn_layers.StackedBiFRNNLayerByLayer, cell_tpl=Cell(), frnn_tpl=pair)
    assert type(one_way.rnn[0]) is type(two_way.rnn[0].bak_rnn) is Mine


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (rnn_layers.FRNN, {}, "num_input_nodes is not set"),
        (rnn_layers.StackedFRNNLayerByLayer, {"cell_tpl": [Cell()] * 2}, "num_layers is 1"),
        (
            rnn_layers.StackedFRNNLayerByLayer,
            {"cell_tpl": Cell(4, 2), "num_layers": 2},
            "layer 1 num_input_nodes=4, but the layer below num_output_nodes=2",
        ),
        (rnn_layers.StackedBiFRNNLayerByLayer, {"num_output_nodes": 3}, "must be even"),
    ],
)
def test_bad_params(cls, options, message):
    with pytest.raises(ParamsError, match=f"^rnn.*{message}"):
        Build(cls, **options)


@pytest.mark.parametrize(
    ("packed", "args", "message"),
    [
        (False, [X[..., :3], None], r"num_input_nodes=4\], but has \[5, 2, 3\]"),
        (False, [X, NO_PADDING[..., 0]], r"paddings must have shape \[time=5, batch=2, 1\]"),
        (False, [X, None, NestedMap(rnn=[{}, {}])], "must have 1 states, but has 2"),
        (True, [X, None], "needs a segment_id"),
    ],
)
def test_bad_input(packed, args, message):
    layer = Build(rnn_layers.StackedFRNNLayerByLayer, cell_tpl=Lstm(), packed_input=packed)
    with pytest.raises(InputError, match=f"^rnn.*{message}"):
        layer.FPropDefaultTheta(*args)
