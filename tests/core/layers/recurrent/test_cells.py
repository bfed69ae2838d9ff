import numpy as np
import pytest
import tensorflow as tf

from lingo.core import cluster_factory, py_utils, rnn_cell
from lingo.core.base_layer import InputError
from lingo.core.py_utils import NestedMap
from lingo.core.tshape import Shape

LSTM, LN_LSTM = rnn_cell.LSTMCellSimple, rnn_cell.LayerNormalizedLSTMCellSimple
GRU = rnn_cell.GRUCell


def Build(cls, **options):
    widths = {"num_input_nodes": 2, "num_output_nodes": 3}
    return cls.Params(name="cell", dtype=tf.float64, **widths).Set(**options).Instantiate()


def Draw(cell, batch=4):
    """Random weights, a state and an input."""
    normal = np.random.default_rng(0).standard_normal
    state = NestedMap(c=normal([batch, cell.hidden_size]), m=normal([batch, 3]))
    return cell.vars.Transform(lambda v: normal(v.shape)), state, normal([batch, 2])


def Step(cell, weights, state, **inputs):
    return cell.FProp(weights.Transform(tf.constant), state, NestedMap(inputs))[0]


def Sigmoid(x):
    return 1 / (1 + np.exp(-x))


def Normal(x, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


def Clip(p, c):
    return c.clip(-p.cell_value_cap, p.cell_value_cap) if p.cell_value_cap else c


def Lstm(p, w, state, x):
    count = 3 if p.couple_input_forget_gates else 4
    mixed = np.hstack([x, state.m]) @ w.wm
    if p.cls is LN_LSTM:
        normal = [Normal(gate, p.layer_norm_epsilon) for gate in np.hsplit(mixed, count)]
        mixed = np.hstack(normal) * w.ln_scale
    gates = np.hsplit(mixed + (w.b if p.enable_lstm_bias else 0), count)
    forget = Sigmoid(gates[-2] + p.forget_gate_bias)
    let_in = 1 - forget if count == 3 else Sigmoid(gates[1])
    c = Clip(p, forget * state.c + let_in * np.tanh(gates[0]))
    m = Sigmoid(gates[-1]) * (np.tanh(c) if p.output_nonlinearity else c)
    return c, m @ w.w_proj if p.num_hidden_nodes else m


def Gru(p, w, state, x):
    def Gate(name, m):
        value = np.hstack([x, m]) @ w[f"w_{name}"]
        if p.apply_layer_norm:
            value = Normal(value, p.layer_norm_epsilon) * (1 + w[f"b{name}_ln_scale"])
        return value + (w[f"b_{name}"] if p.enable_gru_bias else 0)

    r, u = Sigmoid(Gate("r", state.m)), Sigmoid(Gate("u", state.m))
    c = Clip(p, (1 - u) * state.c + u * np.tanh(Gate("n", r * state.m)))
    return c, c @ w.w_proj + w.get("b_proj", 0) if p.num_hidden_nodes else c


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (LSTM, {}),
        (LSTM, {"forget_gate_bias": 1.0, "cell_value_cap": 0.3, "enable_lstm_bias": False}),
        (LSTM, {"couple_input_forget_gates": True, "num_hidden_nodes": 5, "cell_value_cap": None}),
        (LN_LSTM, {"output_nonlinearity": False, "layer_norm_epsilon": 0.1}),
        (LN_LSTM, {"couple_input_forget_gates": True, "enable_lstm_bias": False}),
        (GRU, {"layer_norm_epsilon": 0.1, "cell_value_cap": 0.3}),
        (GRU, {"enable_gru_bias": True, "num_hidden_nodes": 5}),
        (GRU, {"apply_layer_norm": False, "num_hidden_nodes": 5}),
    ],
)
def test_a_step(cls, options):
    cell = Build(cls, **options)
    weights, state0, x = Draw(cell)
    state1 = Step(cell, weights, state0, act=[x])
    c, m = (Gru if cls is GRU else Lstm)(cell.params, weights, state0, x)
    np.testing.assert_allclose(state1.c, c)
    np.testing.assert_allclose(cell.GetOutput(state1), m)


def test_padding_keeps_the_state_and_a_reset_clears_it():
    cell = Build(LSTM, reset_cell_state=True, inputs_arity=2)
    weights, state0, x = Draw(cell)
    padding, goes_on = np.array([[0], [0], [1], [1]]), np.array([[0], [1], [0], [1]])
    state1 = Step(cell, weights, state0, act=np.hsplit(x, 2), padding=padding, reset_mask=goes_on)
    cleared = state0.Transform(lambda old: old * goes_on)
    for key, new in zip("cm", Lstm(cell.params, weights, cleared, x), strict=True):
        np.testing.assert_allclose(state1[key], np.where(padding, cleared[key], new))


@pytest.mark.parametrize(("cls", "formula"), [(LSTM, Lstm), (GRU, Gru)])
def test_zoneout_keeps_entries_in_training_and_blends_in_evaluation(cls, formula):
    cell = Build(cls, zo_prob=0.25)
    weights, state0, x = Draw(cell, batch=1000)
    with py_utils.GlobalStepContext(0):
        trained = Step(cell, weights, state0, act=[x])
    with cluster_factory.SetEval(True):
        evaluated = Step(cell, weights, state0, act=[x])
    for key, new in zip("cm", formula(cell.params, weights, state0, x), strict=True):
        is_kept = trained[key].numpy() == state0[key]
        assert is_kept.mean() == pytest.approx(0.25, abs=0.04)
        np.testing.assert_allclose(trained[key].numpy()[~is_kept], new[~is_kept])
        np.testing.assert_allclose(evaluated[key], 0.25 * state0[key] + 0.75 * new)


def test_a_random_first_state_is_for_training_only():
    def Start(seed):
        cell = Build(LSTM, zero_state_init_params=rnn_cell.RNNCellStateInit.RandomNormal(seed))
        with py_utils.GlobalStepContext(0):
            return cell.zero_state(cell.theta, 1000).m.numpy()

    assert Start(1).std() == pytest.approx(1, abs=0.1)
    assert (Start(1) == Start(1)).all()
    assert (Start(1) != Start(2)).all()
    with cluster_factory.SetEval(True):
        assert not Start(1).any()


def test_bias_init():
    init = py_utils.WeightInit.Constant(0.5)
    np.testing.assert_array_equal(Build(LSTM, bias_init=init).vars.b, [0.5] * 12)
    np.testing.assert_array_equal(Build(GRU, bias_init=init, enable_gru_bias=True).vars.b_u, 0.5)


@pytest.mark.parametrize("cls", [LSTM, GRU])
def test_flops_are_two_for_each_entry_of_a_matrix(cls):
    cell = Build(cls, num_hidden_nodes=5)
    entries = sum(np.prod(v.shape) for v in cell.vars.Flatten() if v.shape.rank == 2)
    assert cls.FPropMeta(cell.params, None, NestedMap(act=[Shape([7, 2])])).flops == 14 * entries


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({}, {"act": np.ones([4, 2])}, "list of inputs_arity=1, but is no list"),
        ({"inputs_arity": 2}, {}, "list of inputs_arity=2, but has 1"),
        ({}, {"act": [np.ones([4, 5])]}, r"num_input_nodes=2\], but has \[4, 5\]"),
        ({}, {"act": [np.ones([1, 2])]}, r"state0.c must have shape \[batch=1, hidden=3\]"),
        ({}, {"padding": np.ones([4])}, r"padding must have shape \[batch=4, 1\]"),
        ({"reset_cell_state": True}, {}, "reset_mask must be a tensor"),
    ],
)
def test_bad_input(options, inputs, message):
    cell = Build(LSTM, **options)
    weights, state0, x = Draw(cell)
    with pytest.raises(InputError, match=f"^cell .*{message}"):
        Step(cell, weights, state0, **{"act": [x], **inputs})
