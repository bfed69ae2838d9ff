"""A Transformer from `Builder`, which learns to fill in the hidden words of four sentences."""

from lingo import compat as tf
from lingo import model_registry
from lingo.core import (
    base_input_generator,
    base_model,
    base_model_params,
    batch_major_attention,
    layers,
    optimizer,
    py_utils,
    schedule,
)

VOCAB_SIZE = 12
DIM = 8


class Cloze(base_input_generator.BaseInputGenerator):
    """One batch. Id 0 pads, and 1 hides a word."""

    def _InputBatch(self):
        labels = tf.constant([[3, 4, 5, 6, 7], [8, 9, 10, 0, 0], [11, 2, 0, 0, 0], [5, 7, 9, 4, 0]])
        ids = tf.constant([[3, 1, 5, 1, 7], [1, 9, 10, 0, 0], [11, 1, 0, 0, 0], [1, 7, 1, 4, 0]])
        return py_utils.NestedMap(
            ids=ids,
            labels=labels,
            paddings=tf.cast(tf.equal(ids, 0), tf.float32),
            weights=tf.cast(tf.equal(ids, 1), tf.float32),
        )


class EncoderBuilder(batch_major_attention.Builder):
    """Transformer layers, then a lightweight convolution, a gated block and a norm."""

    @classmethod
    def Params(cls):
        p = super().Params()
        p.Define("num_layers", 1, "How many Transformer layers there are.")
        return p

    def FinalNorm(self, name):
        return self._Graph(name, ["i"], ["o"], ("i.vec->o", self._DefaultLN("ln")))

    def Encoder(self, name):
        return self._Seq(
            name,
            self.TransformerEncoderStack("stack", self.params.num_layers),
            self.LConv("lconv", kernel_size=3),
            self.GatedGeluFeedforward("gated"),
            self.FinalNorm("final"),
        )


class MaskedLm(base_model.BaseTask):
    @classmethod
    def Params(cls):
        p = super().Params()
        p.Define("builder", EncoderBuilder.Params(), "The encoder's builder.")
        return p

    def __init__(self, params):
        super().__init__(params)
        emb = layers.SimpleEmbeddingLayer.Params().Set(vocab_size=VOCAB_SIZE, embedding_dim=DIM)
        emb.use_matmul = True  # Its gradient is then dense in both packages, for L2 and clipping.
        softmax = layers.SimpleFullSoftmax.Params().Set(input_dim=DIM, num_classes=VOCAB_SIZE)
        self.CreateChild("emb", emb)
        self.CreateChild("pos", layers.PositionalEmbeddingLayer.Params().Set(embedding_dim=DIM))
        self.CreateChild("enc", self.params.builder.Instantiate().Encoder("enc"))
        self.CreateChild("softmax", softmax)

    def ComputePredictions(self, theta, input_batch):
        vec = self.emb.EmbLookup(theta.emb, input_batch.ids)
        vec += self.pos.FProp(theta.pos, py_utils.GetShape(vec)[1])
        return self.enc.FProp(theta.enc, py_utils.NestedMap(vec=vec, paddings=input_batch.paddings))

    def ComputeLoss(self, theta, predictions, input_batch):
        xent = self.softmax.FProp(
            theta.softmax,
            tf.reshape(predictions, [-1, DIM]),
            class_weights=tf.reshape(input_batch.weights, [-1, 1]),
            class_ids=tf.reshape(input_batch.labels, [-1, 1]),
        )
        return {"loss": (xent.avg_xent, xent.total_weight)}, {}


@model_registry.RegisterSingleTaskModel
class Model(base_model_params.SingleTaskModelParams):
    def Train(self):
        return Cloze.Params().Set(name="cloze", batch_size=4)

    def Task(self):
        p = MaskedLm.Params().Set(name="mlm")
        p.builder.Set(model_dim=DIM, num_heads=2, ff_hidden_dim=2 * DIM, num_layers=2)
        p.train.Set(learning_rate=0.01, optimizer=optimizer.Adam.Params())
        p.train.Set(l2_regularizer_weight=1e-4, clip_gradient_norm_to_value=1.0)
        p.train.lr_schedule = schedule.LinearSchedule.Params().Set(start=(0, 0.5), limit=(2, 1.0))
        return p
