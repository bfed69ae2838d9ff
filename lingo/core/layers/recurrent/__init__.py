"""Recurrence: loops over time (`recurrent`), cells (`rnn_cell`) and layers (`rnn_layers`)."""
