"""UniTransformers on made-up input: one to train anywhere, and others to size or to time a mesh."""

from __future__ import annotations

from lingo import model_registry
from lingo.core.model import optimizer, schedule
from lingo.core.model.gshard import DenseBuilder
from lingo.core.model.model_params import SingleTaskModelParams
from lingo.tasks.lm.synthetic import CountingInput, CountingModel


class DenseLmTemplate(SingleTaskModelParams):
    """A subclass sets the sizes. Rows and model width lie along the mesh's first axis, heads and
    hidden widths along its second."""

    BATCH_SIZE = 1
    SEQUENCE_LENGTH = 1024
    VOCAB_SIZE = 32000
    NUM_TRANSFORMER_LAYERS = 4
    MODEL_DIM = 8192
    HIDDEN_DIM = 65536
    NUM_HEADS = 128
    ATTENTION_KEY_VALUE_DIM = 128
    GATED_GELU = True
    NUM_EXPERTS = 0
    NUM_GROUPS = 1
    DEVICE_MESH_SHAPE = (1, 1)

    def Train(self) -> CountingInput.Params:
        return CountingInput.Params(
            batch_size=self.BATCH_SIZE, seq_len=self.SEQUENCE_LENGTH, vocab_size=self.VOCAB_SIZE
        )

    def Task(self) -> CountingModel.Params:
        builder = DenseBuilder.Params(
            model_dim=self.MODEL_DIM,
            ff_dim=self.HIDDEN_DIM,
            attention_num_heads=self.NUM_HEADS,
            attention_key_value_dim=self.ATTENTION_KEY_VALUE_DIM,
            attention_combine_dims=True,
            relative_attention_type="bias",
            relative_attention_use_universal_1d_position=True,
            device_mesh_shape=list(self.DEVICE_MESH_SHAPE),
            emb_w_split=[-1, 1],
        )
        if self.NUM_EXPERTS:
            builder.Set(e_dim=self.NUM_EXPERTS, moe_hidden_dim=self.HIDDEN_DIM)
            builder.Set(num_groups=self.NUM_GROUPS, capacity_factor=2.5)
            builder.Set(emh_split=[0, -1, 1], ehm_split=[0, 1, -1], eah_split=[0, -1, 1])
        p = CountingModel.Params(
            name="transformer",
            builder=builder,
            vocab_size=self.VOCAB_SIZE,
            sequence_length=self.SEQUENCE_LENGTH,
            num_transformer_layers=self.NUM_TRANSFORMER_LAYERS,
            positional_embedding=False,
            gated_gelu=self.GATED_GELU,
            moe=bool(self.NUM_EXPERTS),
            label_smoothing=0,
        )
        p.train.Set(
            optimizer=optimizer.XLAShardingAdafactor.Params(beta2=0.99, clipping_threshold=1.0),
            learning_rate=1.0,
            lr_schedule=schedule.SqrtDecay.Params(),
            max_steps=100,
        )
        return p


@model_registry.RegisterSingleTaskModel
class MoELmTiny(DenseLmTemplate):
    """A small GShard mixture of experts that learns to count, on one device or a mesh."""

    BATCH_SIZE = 16
    SEQUENCE_LENGTH = 32
    VOCAB_SIZE = 32
    NUM_TRANSFORMER_LAYERS = 2
    MODEL_DIM = 32
    HIDDEN_DIM = 128
    NUM_HEADS = 4
    ATTENTION_KEY_VALUE_DIM = 8
    NUM_EXPERTS = 4
    NUM_GROUPS = 4

    def Dev(self) -> CountingInput.Params:
        return self.Train().Set(random_seed=2**32 + 1)

    def Task(self) -> CountingModel.Params:
        p = super().Task()
        p.decode.Set(strategy="greedy", max_steps=8)
        p.train.Set(
            optimizer=optimizer.Adam.Params(beta2=0.99),
            learning_rate=0.01,
            lr_schedule=schedule.LinearRampupCosineSchedule.Params(
                warmup_steps=None, warmup_share=0.05
            ),
            max_steps=400,
        )
        return p


@model_registry.RegisterSingleTaskModel
class DenseLm8B2x2(DenseLmTemplate):
    """A dense GShard Transformer of 9 billion weights, for 8 accelerators."""

    DEVICE_MESH_SHAPE = (1, 8)


@model_registry.RegisterSingleTaskModel
class DenseLm128B8x8(DenseLmTemplate):
    """A dense GShard Transformer of 138 billion weights, for 128 accelerators."""

    BATCH_SIZE = 16
    NUM_TRANSFORMER_LAYERS = 64
    DEVICE_MESH_SHAPE = (8, 16)


@model_registry.RegisterSingleTaskModel
class DenseLm175B32x32(DenseLmTemplate):
    """A dense GShard Transformer of GPT-3's size, for 2,048 accelerators."""

    BATCH_SIZE = 1024
    SEQUENCE_LENGTH = 2048
    NUM_TRANSFORMER_LAYERS = 96
    MODEL_DIM = 12288
    HIDDEN_DIM = 49152
    NUM_HEADS = 96
    GATED_GELU = False
    DEVICE_MESH_SHAPE = (64, 32)


@model_registry.RegisterSingleTaskModel
class MoELm64E(DenseLmTemplate):
    """A GShard mixture of 64 experts with 143 billion weights, for 512 accelerators."""

    BATCH_SIZE = 1024
    NUM_TRANSFORMER_LAYERS = 32
    MODEL_DIM = 4096
    HIDDEN_DIM = 16384
    NUM_HEADS = 32
    NUM_EXPERTS = 64
    NUM_GROUPS = 512
    DEVICE_MESH_SHAPE = (64, 8)
