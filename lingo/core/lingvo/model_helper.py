"""Chooses the layer around an RNN cell by the name that a model's params hold."""

from __future__ import annotations

from lingo.core.layers.recurrent.cell import RNNCell
from lingo.core.layers.recurrent.rnn_layers import FRNN, BidirectionalFRNN
from lingo.core.params import Params, ParamsError

__all__ = ["CreateBidirectionalRNNParams", "CreateUnidirectionalRNNParams"]


def CreateUnidirectionalRNNParams(layer_params: Params, cell_params: RNNCell.Params) -> FRNN.Params:
    """An `FRNN` of the cell. `layer_params.unidi_rnn_type` is `func`, `sru` or `quasi_ifo`."""
    _CheckType(layer_params, "unidi_rnn_type", ["func", "sru", "quasi_ifo"])
    return FRNN.Params(cell=cell_params)


def CreateBidirectionalRNNParams(
    layer_params: Params, forward_cell_params: RNNCell.Params, backward_cell_params: RNNCell.Params
) -> BidirectionalFRNN.Params:
    """A `BidirectionalFRNN` of the two cells. `layer_params.bidi_rnn_type` is `func`."""
    _CheckType(layer_params, "bidi_rnn_type", ["func"])
    return BidirectionalFRNN.Params(fwd=forward_cell_params, bak=backward_cell_params)


def _CheckType(params: Params, name: str, choices: list[str]) -> None:
    if params.Get(name) not in choices:
        raise ParamsError(f"Invalid {name}: {params.Get(name)!r}. lingo has {', '.join(choices)}.")
