import tensorflow as tf

from lingo.core import builder_layers as b
from lingo.core import layers
from lingo.core.layer_contract import Example, Floats
from lingo.core.py_utils import NestedMap

X = Floats("batch", 4)
Y = Floats("batch", "time", 2)
FC = layers.FCLayer.Params(name="fc", input_dim=4, output_dim=4, activation="TANH")
LINEAR = b.LinearLayer.Params(name="linear", input_dims=4, output_dims=2)
DROPPED = b.SequentialLayer.Params(sub=[FC, layers.DropoutLayer.Params(keep_prob=0.7)])
TAPPED = b.SequentialLayer.Params(sub=[FC, layers.FetchLayer.Params(name="tap"), LINEAR])

EXAMPLES = [
    Example(b.LinearLayer.Params(input_dims=2, output_dims=6), [Y]),
    Example(b.BiasLayer.Params(dims=4), [NestedMap(a=X, b=Floats("batch", "time", 4))]),
    Example(b.FirstNLayer.Params(n=1), [X, Y]),
    Example(b.ArgIndexLayer.Params(idx=[1, 0]), [X, NestedMap(y=Y)]),
    Example(layers.FetchLayer.Params(), [X, NestedMap(y=Y)]),
    Example(b.MapLayer.Params(fn=lambda x: x * x, fn_meta=lambda x: (x.size, x)), [X, Y]),
    Example(
        b.FnLayer.Params(
            fn=lambda x, y: x * y, fn_meta=lambda x, _: NestedMap(flops=x.size, out_shapes=(x,))
        ),
        [X, Floats("batch", 4)],
    ),
    Example(b.SequentialLayer.Params(sub=[FC], repeat=2), [X]),
    Example(
        b.ParallelLayer.Params(
            sub=[FC, DROPPED],
            merge=lambda outputs: tuple(map(tf.add, *outputs)),
            merge_meta=lambda shapes: NestedMap(flops=shapes[0][0].size, out_shapes=shapes[0]),
        ),
        [X],
    ),
    Example(b.BranchLayer.Params(body=TAPPED, fetches=["tap"]), [X]),
    Example(
        b.GraphLayer.Params(
            input_endpoints=["i"],
            output_endpoints=["o"],
            sub=[("i.x->o.hidden", FC), ("o.hidden->o.narrow", LINEAR)],
        ),
        [NestedMap(x=X)],
    ),
    Example(b.RematerializationLayer.Params(body=DROPPED), [X]),
    Example(b.RepeatLayer.Params(body=DROPPED, repeat=2), [X]),
    Example(
        b.RepeatLayer.Params(body=b.RematerializationLayer.Params(body=DROPPED), repeat=2),
        [X],
        name="rematerialized",
    ),
    Example(
        b.SoftCondLayer.Params(body=FC, cond_dim=4, num_experts=2),
        [X],
        waive={"batch": "The experts are chosen by the mean over the whole batch."},
    ),
]
