"""The optimiser for a new head on a published encoder."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base.layer import Weight
from lingo.core.model import optimizer
from lingo.core.params import Positive


class TwoRateAdam(optimizer.Adam):
    """Adam with a lower rate for the encoder, which has far less to learn than its new head."""

    class Params(optimizer.Adam.Params):
        encoder_share: Positive = 0.1
        """The encoder's learning rate, as a share of the head's."""

    def _Update(
        self, weight: Weight, grad: tf.Tensor, lr: tf.Tensor, slots: list[tf.Variable]
    ) -> tf.Operation:
        if "/encoder/" in weight.name:
            lr = lr * self.params.encoder_share
        return super()._Update(weight, grad, lr, slots)
