"""Record files, and a generator for them that is written as Lingvo's users write theirs."""

import itertools

import pytest
import tensorflow as tf

from lingo.core import base_input_generator, generic_input
from lingo.core.nested_map import NestedMap


def _Raw(record):
    return NestedMap(record=record), 1


class _Input(base_input_generator.BaseSequenceInputGenerator):
    @classmethod
    def Params(cls):
        p = super().Params()
        p.Define("processor", None, "Makes an example of a record.")
        p.Define("more", {}, "Further arguments of GenericInput.")
        return p

    def _DataSourceFromFilePattern(self, file_pattern, input_source_weights=None):
        batch, keys = generic_input.GenericInput(
            processor=self.params.processor or _Raw,
            file_pattern=file_pattern,
            input_source_weights=input_source_weights,
            **self.CommonInputOpArgs() | self.params.more,
        )
        batch.key = keys
        return batch

    def Read(self, count=None, *, position=0, once=False):
        """So many batches or all, as arrays, each with the `position` after it."""
        self.Seek(position, once)
        Next, batches = tf.function(self.GetPreprocessedInputBatch, autograph=False), []
        try:
            for _ in range(count) if count else itertools.count():
                with self.ExplainingErrors():
                    batches.append(Next().Transform(lambda x: x.numpy()))
                batches[-1].position = self.position
        except tf.errors.OutOfRangeError:
            assert not count
        finally:
            self.Close()
        return batches

    def Records(self, *args, **kwargs):
        return [record for batch in self.Read(*args, **kwargs) for record in batch.record]


@pytest.fixture
def make():
    """`make(file_pattern, **params)` is a generator. By default its batches have the `record`s."""
    return lambda pattern, **kw: _Input.Params().Set(file_pattern=pattern, **kw).Instantiate()


@pytest.fixture
def write(tmp_path):
    """`write(name, records)` makes a TFRecord file with TensorFlow's writer, and gives its path."""

    def Write(name, records, compression=""):
        with tf.io.TFRecordWriter(str(tmp_path / name), compression) as writer:
            for record in records:
                writer.write(record if isinstance(record, bytes) else str(record).encode())
        return tmp_path / name

    return Write
