"""GenericInput on its own, as Lingvo's tests call it."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import generic_input
from lingo.core.nested_map import NestedMap
from lingo.errors import DataError, UserError

ONE_BUCKET = {"bucket_upper_bound": [1], "bucket_batch_limit": [8]}


def Run(count, processor, **kwargs):
    """Up to `count` results, from a session."""
    results = []
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        Next = session.make_callable(generic_input.GenericInput(processor, **ONE_BUCKET | kwargs))
        try:
            while len(results) < count:
                results.append(Next())
        except tf.errors.OutOfRangeError:
            pass
    return results


@pytest.mark.slow
def test_three_sources_mix_by_their_weights(write):
    sizes = {"input1": 100, "input2": 200, "input3": 10}
    paths = [write(tag, (f"{tag}:{i:08d}" for i in range(n))) for tag, n in sizes.items()]
    results = Run(
        10000,
        lambda record: ([record, record], 1),
        file_pattern=",".join(f"tfrecord:{path}" for path in paths),
        input_source_weights=[0.2, 0.3, 0.5],
        file_random_seed=0,
        file_buffer_size=32,
        file_parallelism=4,
    )
    seen = collections.Counter()
    for (strs, vals), buckets in results:
        assert strs.shape == vals.shape == (8,)
        assert buckets.tolist() == [1] * 8
        seen.update(strs)
    assert seen.total() == 80000
    for tag, weight in zip(sizes, [0.2, 0.3, 0.5], strict=True):
        counts = [n for record, n in seen.items() if record.startswith(tag.encode())]
        assert sum(counts) / 80000 == pytest.approx(weight, abs=0.01)
        assert len(counts) == sizes[tag]


def test_buckets_padding_and_dropped_records_are_as_in_lingvo(write):
    """Lingvo 0.14.2 gives these batches for the same call."""

    def Process(source_id, record):
        n = tf.strings.to_number(record, tf.int32)
        return NestedMap(s=source_id, x=tf.range(n)), n - 1

    results = Run(
        9,
        Process,
        file_pattern=f"tfrecord:{write('a', range(10))}",
        bucket_upper_bound=[3, 6],
        bucket_batch_limit=[4, 2],
        dynamic_padding_dimensions=[-1, 0],
        dynamic_padding_constants=[0, 9],
        repeat_count=1,
        require_sequential_order=True,
    )
    assert [(b.s.tolist(), b.x.tolist(), keys.tolist()) for b, keys in results] == [
        ([0] * 4, [[0, 9, 9, 9], [0, 1, 9, 9], [0, 1, 2, 9], [0, 1, 2, 3]], [0, 1, 2, 3]),
        ([0] * 2, [[0, 1, 2, 3, 4, 9], [0, 1, 2, 3, 4, 5]], [4, 5]),
        ([0], [[0, 1, 2, 3, 4, 5, 6]], [6]),
    ]


def test_source_id_is_the_place_in_the_pattern_and_a_weight_of_zero_gives_nothing(write):
    pattern = "tfrecord:" + ",".join(str(write(f"f{i}", [i] * 3)) for i in range(3))
    results = Run(
        5,
        lambda record, source_id: (NestedMap(both=[record, source_id]), 1),
        file_pattern=pattern,
        input_source_weights=[1, 0, 3],
    )
    pairs = {pair for batch, _ in results for pair in zip(*batch.both, strict=True)}
    assert pairs == {(b"0", 0), (b"2", 2)}
    assert isinstance(results[0][0].both, list)


@tf.function
def TracedElsewhere(n):
    return tf.cond(n > 2, lambda: 2 * n, lambda: n + n)


TracedElsewhere.get_concrete_function(tf.TensorSpec([], tf.int32))


@pytest.mark.parametrize(
    "double",
    [
        lambda n: tf.while_loop(lambda i: i < 2 * n, lambda i: [i + 1], [0])[0],
        lambda n: tf.numpy_function(lambda x: np.int32(2 * x), [n], tf.int32),
        TracedElsewhere,
    ],
)
def test_a_processor_may_loop_branch_and_call_python(write, double):
    results = Run(
        2,
        lambda record: ([double(tf.strings.to_number(record, tf.int32))], 1),
        file_pattern=f"tfrecord:{write('a', range(8))}",
    )
    assert [sorted(values) for (values,), _ in results] == [list(range(0, 16, 2))] * 2


def test_it_advances_in_a_function_and_is_refused_eagerly(write):
    pattern = f"tfrecord:{write('a', range(16))}"

    def Next():
        table = {str(i): -i for i in range(16)}
        with tf.init_scope():
            pairs = tf.lookup.KeyValueTensorInitializer(list(table), list(table.values()))
            Next.table = tf.lookup.StaticHashTable(pairs, 1)
        return generic_input.GenericInput(
            lambda record: ([Next.table[record]], 1), file_pattern=pattern, **ONE_BUCKET
        )[0][0]

    traced = tf.function(Next)
    assert sorted(np.concatenate([traced(), traced()])) == list(range(-15, 1))
    with pytest.raises(UserError, match="first batch each time"):
        Next()


def test_data_of_which_nothing_fits_is_an_error_and_no_hang(write, make):
    pattern = f"tfrecord:{write('a', range(5))}"
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Every record of .* is dropped"):
        Run(1, lambda record: ([record], 2), file_pattern=pattern)
    with pytest.raises(DataError, match="too long for bucket_upper_bound 0"):
        make(pattern, bucket_upper_bound=[0]).Read(1)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"bucket_upper_bound": [1, 2]}, "one number for each bucket"),
        ({"bucket_upper_bound": [2, 2], "bucket_batch_limit": [1, 1]}, "must increase"),
        ({"bucket_batch_limit": [0]}, "bucket_batch_limit"),
        ({"file_bufer_size": 1}, "Did you mean file_buffer_size"),
        ({"flush_every_n": 5}, "flush_every_n"),
        ({"repeat_count": 0}, "-1 for no end"),
        ({"input_replica_id": 1}, "below num_input_replicas"),
        ({"num_input_replicas": 9, "input_replica_id": 8}, "too few records"),
        ({"input_source_weights": [1]}, "1 weights for the 2"),
        ({"input_source_weights": [0, 0]}, "not all 0"),
        ({"input_source_weights": [1, 1], "repeat_count": 2}, "never end"),
        ({"dynamic_padding_dimensions": [0, 0]}, "2 entries, for 1"),
        ({"dynamic_padding_dimensions": [1]}, "axis 1"),
        ({"packed_length": 4}, "scalar"),
        ({"processor": lambda record: record}, "must return a pair"),
        ({"processor": lambda record: ([record], 1.5)}, "one whole number"),
        ({"processor": lambda record: ([[1, 2], record], [1])}, "one whole number"),
    ],
)
def test_arguments_that_make_no_sense_are_named(write, kwargs, message):
    path = write("a", range(3))
    call = {"processor": lambda record: ([record], 1), "file_pattern": f"tfrecord:{path},{path}"}
    with pytest.raises(UserError, match=message):
        Run(1, **call | kwargs)
