"""Recurrent cells: Lingvo's `rnn_cell`."""

from lingo.core.layers.recurrent.cell import RNNCell, RNNCellStateInit
from lingo.core.layers.recurrent.gru import GRUCell
from lingo.core.layers.recurrent.lstm import LayerNormalizedLSTMCellSimple, LSTMCellSimple

__all__ = [
    "GRUCell",
    "LSTMCellSimple",
    "LayerNormalizedLSTMCellSimple",
    "RNNCell",
    "RNNCellStateInit",
]
