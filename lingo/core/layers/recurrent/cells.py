"""Recurrent cells: Lingvo's `rnn_cell`."""

from lingo.core.layers.recurrent.cell import RNNCell, RNNCellStateInit
from lingo.core.layers.recurrent.conv_lstm import ConvLSTMCell
from lingo.core.layers.recurrent.gru import GRUCell
from lingo.core.layers.recurrent.lstm import (
    LayerNormalizedLSTMCell,
    LayerNormalizedLSTMCellSimple,
    LSTMCellSimple,
)
from lingo.core.layers.recurrent.sru import SRUCell

__all__ = [
    "ConvLSTMCell",
    "GRUCell",
    "LSTMCellSimple",
    "LayerNormalizedLSTMCell",
    "LayerNormalizedLSTMCellSimple",
    "RNNCell",
    "RNNCellStateInit",
    "SRUCell",
]
