"""BaseLayer and what it stands on: variables, initialisers, random streams and shapes."""

import tensorflow as tf

from lingo.core.params import hints

hints.CODECS[tf.DType] = hints.Codec(
    description="a dtype such as float32",
    # tf.as_dtype would also take a number, as an index into TensorFlow's own table.
    decode=lambda value: tf.as_dtype(None if isinstance(value, int) else value),
    encode=lambda dtype: dtype.name,
)
