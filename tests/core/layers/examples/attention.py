import tensorflow as tf

from lingo.core import attention, batch_major_attention, layers, layers_with_attention
from lingo.core.layer_contract import Example, Floats, Ids, Paddings, Steps

bma = batch_major_attention
TIME_MAJOR = [Floats("time", "batch", 4), Paddings("time", "batch")]
TIME_MAJOR_AUX = [Floats("source", "batch", 4), Paddings("source", "batch")]
BATCH_MAJOR = [Floats("batch", "time", 4), Paddings("batch", "time")]
BATCH_MAJOR_AUX = [Floats("batch", "source", 4), Paddings("batch", "source")]
FEED_FORWARD = layers_with_attention.TransformerFeedForwardLayer.Params(
    hidden_dim=6, activation="TANH"
)
ROTARY = layers.RotaryPositionalEmbeddingLayer.Params()


def _OneQuery(p):
    source = [Floats("time", "batch", 4), Floats("time", "batch", 6), Paddings("time", "batch")]
    return Example(p.Set(source_dim=4, query_dim=4, hidden_dim=4), [Floats("batch", 4), *source])


def _Steps(step, time_axis=1, frames=1):
    def Start(layer, theta, x, *_):
        return layer.InitStates(theta, tf.shape(x)[1 - time_axis], tf.shape(x)[time_axis])

    def Step(*args):
        outputs = step(*args)
        return outputs[0], outputs[-1]

    return Steps(Start, Step, frames=frames)


def _SelfAttention(p):
    return Example(
        p.Set(input_dim=4, hidden_dim=8, num_heads=4, atten_dropout_prob=0.2),
        BATCH_MAJOR,
        call=lambda layer, theta, x, pad: layer.FProp(theta, x, x, x, pad, causal=True),
        meta=lambda p, x, pad: p.cls.FPropMeta(p, x, x, x, pad),
        steps=_Steps(
            lambda layer, theta, state, t, x, _: layer.ExtendStep(
                theta, x, state, None, None, None, t
            ),
            frames=2,
        ),
    )


def _Local(p):
    def Step(layer, theta, state, t, x, paddings):
        return layer.StreamStep(theta, x, paddings, x, paddings, state)[::2]

    return Example(
        p.Set(input_dim=4, hidden_dim=4, num_heads=2, left_context=3),
        BATCH_MAJOR,
        call=lambda layer, theta, x, pad: layer.FProp(theta, x, x, x, pad),
        meta=lambda p, x, pad: p.cls.FPropMeta(p, x, x, x, pad),
        steps=Steps(lambda layer, theta, x, _: layer.zero_state(x.shape[0]), Step, frames=2),
    )


def _DecoderStep(layer, theta, state, t, x, _, aux=None, aux_paddings=None):
    return layer.ExtendStep(theta, x, aux, aux_paddings, state, t)


EXAMPLES = [
    _OneQuery(attention.AdditiveAttention.Params()),
    _OneQuery(
        attention.LocationSensitiveAttention.Params(location_filter_size=3, location_num_filters=2)
    ),
    _OneQuery(attention.DotProductAttention.Params(atten_logit_cap=2.0)),
    _OneQuery(
        attention.MultiHeadedAttention.Params(
            use_source_vec_as_attention_value=False, atten_dropout_prob=0.2
        )
    ),
    Example(FEED_FORWARD.Copy().Set(input_dim=4, output_dim=3, relu_dropout_prob=0.2), TIME_MAJOR),
    Example(
        layers_with_attention.TransformerAttentionLayer.Params(
            source_dim=4, num_attention_heads=2, is_masked=True
        ),
        TIME_MAJOR,
        steps=_Steps(
            lambda layer, theta, state, t, x, _: layer.ExtendStep(theta, x[0], state, t),
            time_axis=0,
        ),
    ),
    Example(
        layers_with_attention.TransformerLayer.Params(
            source_dim=4,
            is_decoder=True,
            tr_atten_tpl=layers_with_attention.TransformerAttentionLayer.Params(
                num_attention_heads=2
            ),
            tr_fflayer_tpl=FEED_FORWARD,
        ),
        TIME_MAJOR + TIME_MAJOR_AUX,
        steps=_Steps(
            lambda layer, theta, state, t, x, _, *aux: layer.ExtendStep(
                theta, x[0], state, *aux, t
            ),
            time_axis=0,
        ),
    ),
    Example(
        bma.MultiHeadedProjectionLayer.Params(input_dim=4, num_heads=2, dim_per_head=6),
        BATCH_MAJOR[:1],
    ),
    Example(bma.PerDimScaleLayer.Params(dim=4), BATCH_MAJOR[:1]),
    Example(
        bma.BucketedRelativeBias.Params(num_heads=2, num_buckets=6, max_distance=9),
        [Ids("batch", "time", below=12), Ids("batch", "source", below=12)],
    ),
    _SelfAttention(
        bma.MultiHeadedAttention.Params(
            num_kv_heads=2, rope_tpl=ROTARY, relative_bias_tpl=bma.BucketedRelativeBias.Params()
        )
    ),
    _SelfAttention(
        bma.MultiHeadedAttention.Params(
            qk_norm_tpl=layers.RMSNorm.Params(epsilon=0.1), sliding_window=2, without_bias=["post"]
        )
    ),
    _SelfAttention(bma.MultiHeadedAttentionXL.Params(rel_pos_emb_dim=6)),
    _SelfAttention(bma.MultiHeadedAttentionRPE.Params(rel_pos_radius=2, rel_pos_emb_dim=3)),
    Example(
        layers.RelativePositionalEmbeddingLayer.Params(radius=2, dim=3),
        [Ids("batch", "time", below=4)],
    ),
    _Local(bma.LocalSelfAttention.Params(force_consistent_probs_shape=True)),
    _Local(bma.LocalSelfAttentionXL.Params(rel_pos_emb_dim=6, force_consistent_probs_shape=True)),
    Example(bma.ResidualAddLayer.Params(residual_weight=0.5), BATCH_MAJOR[:1] * 2),
    Example(bma.ReZeroAddLayer.Params(), BATCH_MAJOR[:1] * 2),
    Example(
        layers_with_attention.StochasticResidualLayer.Params(survival_prob=0.6), BATCH_MAJOR[:1] * 2
    ),
    Example(bma.PaddingLayer.Params(), BATCH_MAJOR),
    Example(bma.StrideLayer.Params(stride=2), BATCH_MAJOR[:1]),
    Example(
        bma.RepeatedTransformerLayer.Params(
            repeat=2,
            body=bma.TransformerLayer.Params(input_dim=4, num_heads=2, tr_fflayer_tpl=FEED_FORWARD),
        ),
        BATCH_MAJOR,
    ),
    Example(
        bma.TransformerAttentionLayer.Params(input_dim=4, num_heads=2, primer_hybrid_norm=True),
        [BATCH_MAJOR[0], *BATCH_MAJOR_AUX],
    ),
    Example(
        bma.TransformerLayer.Params(input_dim=4, num_heads=2, tr_fflayer_tpl=FEED_FORWARD),
        BATCH_MAJOR,
    ),
    Example(
        bma.TransformerDecoderLayer.Params(input_dim=4, num_heads=2, tr_fflayer_tpl=FEED_FORWARD),
        BATCH_MAJOR + BATCH_MAJOR_AUX,
        steps=_Steps(_DecoderStep),
    ),
    Example(
        bma.StackedTransformerLayers.Params(
            num_layers=2,
            mdl_dim=4,
            hidden_dim=6,
            num_atten_heads=2,
            dropout_prob=0.1,
            mask_self_atten=True,
            final_layer_norm=True,
            transformer_layer_params_tpl=bma.TransformerLayer.Params(tr_fflayer_tpl=FEED_FORWARD),
        ),
        BATCH_MAJOR,
        steps=_Steps(_DecoderStep),
    ),
]
