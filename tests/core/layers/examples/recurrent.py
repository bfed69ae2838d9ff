from lingo.core import attention, layers, rnn_cell, rnn_layers
from lingo.core.layer_contract import Example, Floats, Paddings, Steps
from lingo.core.py_utils import NestedMap

WIDTHS = {"num_input_nodes": 2, "num_output_nodes": 4}
LSTM = rnn_cell.LSTMCellSimple.Params(**WIDTHS)
GRU = rnn_cell.GRUCell.Params(**WIDTHS)
STEP = NestedMap(act=[Floats("batch", 2)], padding=Paddings("batch", 1))
SEQUENCE = [Floats("time", "batch", 2), Paddings("time", "batch", 1)]
FRAME_BY_FRAME = Steps(
    start=lambda layer, theta, inputs, _: layer.zero_state(theta, inputs.shape[1]),
    step=lambda layer, theta, state, _, *frame: layer.FProp(theta, *frame, state),
)


def _State(hidden):
    return NestedMap(c=Floats("batch", hidden), m=Floats("batch", 4))


EXAMPLES = [
    Example(LSTM.Copy().Set(num_hidden_nodes=6, zo_prob=0.2), [_State(6), STEP]),
    Example(rnn_cell.LayerNormalizedLSTMCellSimple.Params(**WIDTHS), [_State(4), STEP]),
    Example(GRU.Copy().Set(num_hidden_nodes=6, enable_gru_bias=True), [_State(6), STEP]),
    Example(
        rnn_layers.FRNN.Params(cell=LSTM.Copy().Set(zo_prob=0.2)), SEQUENCE, steps=FRAME_BY_FRAME
    ),
    Example(rnn_cell.LayerNormalizedLSTMCell.Params(**WIDTHS), [_State(4), STEP]),
    Example(
        rnn_cell.SRUCell.Params(**WIDTHS, num_hidden_nodes=6, pointwise_peephole=True),
        [_State(6), STEP],
    ),
    Example(
        rnn_cell.ConvLSTMCell.Params(
            inputs_shape=[None, 3, 2, 1], cell_shape=[None, 3, 2, 2], filter_shape=[2, 2]
        ),
        [
            NestedMap(c=Floats("batch", 3, 2, 2), m=Floats("batch", 3, 2, 2)),
            NestedMap(act=[Floats("batch", 3, 2, 1)], padding=Paddings("batch", 1)),
        ],
    ),
    Example(rnn_layers.RNN.Params(cell=GRU), SEQUENCE, steps=FRAME_BY_FRAME),
    Example(
        rnn_layers.FRNNWithAttention.Params(
            cell=LSTM.Copy().Set(num_input_nodes=5),
            attention=attention.AdditiveAttention.Params(source_dim=3, query_dim=4, hidden_dim=2),
        ),
        [Floats("source", "batch", 3), Paddings("source", "batch"), *SEQUENCE],
    ),
    Example(rnn_layers.BidirectionalFRNN.Params(fwd=LSTM, bak=GRU), SEQUENCE),
    Example(
        rnn_layers.StackedFRNNLayerByLayer.Params(
            num_layers=2,
            num_input_nodes=2,
            cell_tpl=LSTM.Copy().Set(num_input_nodes=4),
            dropout=layers.DropoutLayer.Params(keep_prob=0.8),
        ),
        SEQUENCE,
        steps=FRAME_BY_FRAME,
    ),
    Example(rnn_layers.StackedBiFRNNLayerByLayer.Params(cell_tpl=LSTM), SEQUENCE),
]
