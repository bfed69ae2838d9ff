"""An RNN translation model with attention, which learns to reverse four sentences."""

from lingo import compat as tf
from lingo import model_registry
from lingo.core import (
    attention,
    base_input_generator,
    base_layer,
    base_model,
    base_model_params,
    layers,
    model_helper,
    optimizer,
    py_utils,
    rnn_cell,
    rnn_layers,
    schedule,
)

VOCAB_SIZE = 12
DIM = 8


class Reversals(base_input_generator.BaseInputGenerator):
    """One batch. Id 0 pads, 1 starts a target and 2 ends it."""

    def _InputBatch(self):
        source = tf.constant([[3, 4, 5, 6, 7], [8, 9, 10, 0, 0], [11, 3, 0, 0, 0], [5, 7, 9, 4, 0]])
        labels = tf.constant(
            [[7, 6, 5, 4, 3, 2], [10, 9, 8, 2, 0, 0], [3, 11, 2, 0, 0, 0], [4, 9, 7, 5, 2, 0]]
        )
        ids = tf.pad(labels[:, :-1], [[0, 0], [1, 0]], constant_values=1)
        return py_utils.NestedMap(
            src=py_utils.NestedMap(ids=source, paddings=tf.cast(tf.equal(source, 0), tf.float32)),
            tgt=py_utils.NestedMap(
                ids=ids, labels=labels, paddings=tf.cast(tf.equal(labels, 0), tf.float32)
            ),
        )


class Encoder(base_layer.BaseLayer):
    """A bidirectional layer, then a unidirectional one with a highway around it."""

    @classmethod
    def Params(cls):
        p = super().Params()
        p.Define("emb", layers.SingleShardEmbeddingLayer.Params(), "The source embedding.")
        p.Define("cell", rnn_cell.LayerNormalizedLSTMCell.Params(), "The cell of each layer.")
        p.Define("bidi_rnn_type", "func", "For CreateBidirectionalRNNParams.")
        p.Define("unidi_rnn_type", "func", "For CreateUnidirectionalRNNParams.")
        return p

    def __init__(self, params):
        super().__init__(params)
        p = self.params
        self.CreateChild("emb", p.emb.Copy().Set(vocab_size=VOCAB_SIZE, embedding_dim=DIM))
        half = p.cell.Copy().Set(num_input_nodes=DIM, num_output_nodes=DIM // 2)
        bidi = model_helper.CreateBidirectionalRNNParams(
            p, half.Copy().Set(name="forward"), half.Copy().Set(name="backward")
        )
        self.CreateChild("bidi", bidi)
        whole = p.cell.Copy().Set(name="top", num_input_nodes=DIM, num_output_nodes=DIM)
        self.CreateChild("unidi", model_helper.CreateUnidirectionalRNNParams(p, whole))
        self.CreateChild("highway", layers.HighwaySkipLayer.Params().Set(input_dim=DIM))

    def FProp(self, theta, source):
        paddings = tf.expand_dims(tf.transpose(source.paddings), -1)
        xs = self.emb.EmbLookup(theta.emb, tf.transpose(source.ids))
        xs = self.bidi.FProp(theta.bidi, xs, paddings)
        ys, _ = self.unidi.FProp(theta.unidi, xs, paddings)
        return self.highway.FProp(theta.highway, xs, ys, paddings), paddings[:, :, 0]


class Decoder(base_layer.BaseLayer):
    """An LSTM that attends to the source, and an SRU that reads its output and the context."""

    @classmethod
    def Params(cls):
        p = super().Params()
        p.Define("emb", layers.SingleShardEmbeddingLayer.Params(), "The target embedding.")
        p.Define("attention", attention.LocationSensitiveAttention.Params(), "The attention.")
        p.Define("softmax", layers.SingleShardFullSoftmax.Params(), "The output layer.")
        return p

    def __init__(self, params):
        super().__init__(params)
        p = self.params
        self.CreateChild("emb", p.emb.Copy().Set(vocab_size=VOCAB_SIZE, embedding_dim=DIM))
        widths = {"num_input_nodes": 2 * DIM, "num_output_nodes": DIM}
        attending = rnn_layers.FRNNWithAttention.Params().Set(
            cell=rnn_cell.LSTMCellSimple.Params().Set(name="first", **widths),
            attention=p.attention.Copy().Set(source_dim=DIM, query_dim=DIM, hidden_dim=DIM),
        )
        self.CreateChild("attending", attending)
        second = rnn_cell.SRUCell.Params().Set(name="second", **widths)
        self.CreateChild("rnn", rnn_layers.FRNN.Params().Set(cell=second))
        self.CreateChild("softmax", p.softmax.Copy().Set(input_dim=DIM, num_classes=VOCAB_SIZE))

    def FProp(self, theta, encoded, source_paddings, target):
        paddings = tf.expand_dims(tf.transpose(target.paddings), -1)
        xs = self.emb.EmbLookup(theta.emb, tf.transpose(target.ids))
        contexts, ys, _, _ = self.attending.FProp(
            theta.attending, encoded, source_paddings, xs, paddings
        )
        ys, _ = self.rnn.FProp(theta.rnn, tf.concat([ys, contexts], -1), paddings)
        return self.softmax.FProp(
            theta.softmax,
            tf.reshape(ys, [-1, DIM]),
            class_weights=tf.reshape(1 - paddings, [-1, 1]),
            class_ids=tf.reshape(tf.transpose(target.labels), [-1, 1]),
        )


class Translation(base_model.BaseTask):
    def __init__(self, params):
        super().__init__(params)
        self.CreateChild("enc", self.params.encoder)
        self.CreateChild("dec", self.params.decoder)

    def ComputePredictions(self, theta, input_batch):
        encoded, paddings = self.enc.FProp(theta.enc, input_batch.src)
        return self.dec.FProp(theta.dec, encoded, paddings, input_batch.tgt)

    def ComputeLoss(self, theta, predictions, input_batch):
        return {"loss": (predictions.avg_xent, predictions.total_weight)}, {}


@model_registry.RegisterSingleTaskModel
class Model(base_model_params.SingleTaskModelParams):
    def Train(self):
        return Reversals.Params().Set(name="reversals", batch_size=4)

    def Task(self):
        p = Translation.Params().Set(name="mt", encoder=Encoder.Params(), decoder=Decoder.Params())
        p.decoder.attention.Set(location_filter_size=3, location_num_filters=2)
        p.train.Set(learning_rate=0.03, optimizer=optimizer.Adam.Params())
        p.train.Set(l2_regularizer_weight=1e-4, clip_gradient_norm_to_value=0.5)
        p.train.grad_norm_tracker = layers.GradNormTracker.Params()
        p.train.lr_schedule = schedule.CombinedMinimumSchedule.Params().Set(
            schedules=[
                schedule.LinearSchedule.Params().Set(start=(0, 0.5), limit=(2, 1.0)),
                schedule.ExponentialSchedule.Params().Set(start=(3, 1.0), limit=(9, 0.1)),
            ]
        )
        return p
