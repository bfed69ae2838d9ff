"""Order, resuming, shards, evaluation and packing, through a Lingvo-style generator."""

import collections
import functools
import logging

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_input_generator, cluster_factory, generic_input
from lingo.core.data import packing, pipeline
from lingo.core.hyperparams import ParamsError
from lingo.core.nested_map import NestedMap


def Sequence(record):
    """The number n becomes n % 10 copies of itself."""
    n = tf.strings.to_number(record, tf.int32)
    return NestedMap(ids=tf.fill([n % 10], n)), n % 10


BUCKETED = {
    "processor": Sequence,
    "bucket_upper_bound": [3, 8],
    "bucket_batch_limit": [5, 3],
    "more": {"dynamic_padding_dimensions": [0]},
}
PACKED = {"processor": Sequence, "packed_length": 8, "bucket_batch_limit": [3]}


@pytest.fixture
def numbers(tmp_path, write):
    """A pattern for 0 to 99, in three files."""
    for name, part in zip("abc", np.split(np.arange(100), [50, 57]), strict=True):
        write(f"n{name}", part)
    return f"tfrecord:{tmp_path}/n?"


@pytest.fixture
def short_stretches(monkeypatch):
    monkeypatch.setattr(pipeline, "_MIN_STRETCH_RECORDS", 1)
    monkeypatch.setattr(pipeline, "_MIN_STRETCH_BATCHES", 1)
    monkeypatch.setattr(pipeline, "MIXING_BLOCK", 32)


def Plain(batches):
    return [batch.Transform(lambda x: np.asarray(x).tolist()) for batch in batches]


def Numbers(generator, *args, **kwargs):
    return list(map(int, generator.Records(*args, **kwargs)))


@pytest.mark.parametrize("buffer_size", [30, 100])
def test_each_epoch_is_a_new_shuffle_that_only_the_seed_changes(numbers, make, buffer_size):
    make = functools.partial(make, file_buffer_size=buffer_size)
    first = Numbers(make(numbers), 25)
    assert sorted(first[:100]) == sorted(first[100:]) == list(range(100))
    assert first[:100] != first[100:]
    assert first == Numbers(make(numbers, num_batcher_threads=3), 25)
    assert first != Numbers(make(numbers, file_random_seed=1), 25)


def test_a_file_seed_of_zero_follows_the_runs_seed(numbers, make):
    orders = []
    for seed in (0, 1, 0):
        tf.random.set_seed(seed)
        orders.append(Numbers(make(numbers, file_random_seed=0), 3))
    tf.random.set_seed(None)
    assert orders[0] == orders[2] != orders[1]


def test_the_buffer_and_the_open_files_bound_the_shuffle(numbers, make):
    assert sorted(Numbers(make(numbers, file_buffer_size=1), 1)[:3]) == [0, 50, 57]
    alone = Numbers(make(numbers, file_buffer_size=1, file_parallelism=1), 1)
    assert np.diff(alone[:7]).tolist() == [1] * 6


def test_repeat_count_and_num_samples(numbers, make, short_stretches):
    generator = make(numbers, repeat_count=3, num_samples=53, bucket_batch_limit=[100])
    assert sorted(Numbers(generator)) == sorted(3 * list(range(53)))
    assert generator.Summary().startswith("the first 53 (num_samples) of 100 records in 3 files")


def test_replicas_share_the_records_out_whatever_their_seeds(numbers, make):
    params = {"num_input_replicas": 3, "repeat_count": 1}
    shards = [
        Numbers(make(numbers, input_replica_id=i, file_random_seed=i + 1, **params))
        for i in range(3)
    ]
    assert [sorted(shard) for shard in shards] == [list(range(i, 100, 3)) for i in range(3)]


@pytest.mark.parametrize("params", [BUCKETED, PACKED], ids=["bucketed", "packed"])
def test_a_mixed_shuffled_stream_resumes_exactly(numbers, write, make, short_stretches, params):
    pairs = [(numbers, 0.7), (f"tfrecord:{write('z', range(100, 117), 'GZIP')}", 0.3)]
    params = {"use_within_batch_mixing": True, "file_buffer_size": 20, **params}
    whole = make(pairs, **params).Read(80)
    starts = [i for i in range(1, 70) if whole[i].position - whole[i - 1].position > 1]
    assert len(starts) >= 2, "It should cross from stretch to stretch."
    resumed = make(pairs, num_batcher_threads=2, **params)
    for i in (starts[0], starts[1] + 2):
        assert Plain(resumed.Read(80 - i, position=whole[i - 1].position)) == Plain(whole[i:])


def test_resuming_replays_one_stretch_however_far_the_run_is(numbers, make, short_stretches):
    calls = []

    def Counted(record):
        return NestedMap(n=tf.numpy_function(lambda: calls.append(0) or 0, [], tf.int64)), 1

    generator = make(numbers, processor=Counted, file_buffer_size=9, bucket_batch_limit=[10])
    batches = generator.Read(11)
    stretch = batches[10].position - batches[0].position
    calls.clear()
    generator.Read(1, position=10**6 * stretch + 9)
    assert 100 <= len(calls) < 200


def test_a_mixture_goes_through_each_source_epoch_by_epoch(write, make, short_stretches):
    pairs = [(f"tfrecord:{write(f'f{n}', range(n, n + 45))}", 1) for n in (0, 100)]
    drawn = Numbers(make(pairs, use_within_batch_mixing=True), 60)
    small, large = [n for n in drawn if n < 100], [n - 100 for n in drawn if n >= 100]
    for epoch in np.reshape([small[:225], large[:225]], [10, 45]):
        assert sorted(epoch) == list(range(45))
    assert small != large


def test_training_batches_are_full_and_lose_no_example(numbers, make, short_stretches):
    batches = make(numbers, **BUCKETED).Read(25)  # 40 short examples and 50 long ones: 8 + 17.
    for batch in batches:
        low, high, size = (0, 3, 5) if batch.key[0] <= 3 else (4, 8, 3)
        assert batch.ids.shape == (size, batch.key.max())
        assert ((low <= batch.key) & (batch.key <= high)).all()
    seen = {row[0] for batch in batches for row in batch.ids if row.any()}
    assert seen == {n for n in range(100) if 0 < n % 10 < 9}


def test_evaluation_reads_each_example_once_and_tells_of_the_long(numbers, write, make, caplog):
    pairs = [(numbers, 0.9), (f"tfrecord:{write('z', [101, 105, 109])}", 0.1)]
    generator = make(pairs, use_within_batch_mixing=True, **BUCKETED)
    logging.getLogger(pipeline.__name__).addHandler(caplog.handler)
    for _ in range(2):
        batches = generator.Read(once=True)
        seen = sorted(row.sum() for batch in batches for row in batch.ids)
        assert seen == sorted(n * (n % 10) for n in [*range(100), 101, 105] if n % 10 < 9)
        assert generator.num_dropped == 11
    logging.getLogger(pipeline.__name__).removeHandler(caplog.handler)
    (warning,) = {record for record in caplog.records if record.name == pipeline.__name__}
    assert "Dropped 11 examples" in warning.message and "bucket_upper_bound 8" in warning.message
    summary = generator.Summary()
    assert summary.startswith("0.9 from 100 records in 3 files")
    assert summary.endswith("lengths 0 to 9, median 5; 11 too long for bucket_upper_bound 8")


def test_the_processor_sees_evaluation_even_after_a_summary(numbers, make):
    generator = make(numbers, processor=lambda _: (NestedMap(record=generator.do_eval), 1))
    generator.Summary()
    with cluster_factory.SetEval(True):
        assert all(generator.Records(1, once=True))


def test_packed_rows_hold_each_pair_once_with_its_segment_and_positions(numbers, make):
    def Pair(record):
        n = tf.strings.to_number(record, tf.int32)
        src = NestedMap(ids=tf.fill([n % 10 + 1], n), paddings=tf.zeros([n % 10 + 1]))
        return NestedMap(src=src, tgt=NestedMap(frames=tf.fill([n % 4 + 1, 2], n))), n % 10 + 1

    more = {"dynamic_padding_constants": [-1, 1, -1]}
    generator = make(numbers, processor=Pair, packed_length=9, more=more)
    batches = generator.Read(once=True)
    rows = tf.nest.map_structure(lambda *xs: np.concatenate(xs), *[[b.src, b.tgt] for b in batches])
    (src, tgt), seen = rows, []
    assert src.ids.shape[1:] == (9,) and tgt.frames.shape[1:] == (9, 2)
    for row in range(len(src.ids)):
        for segment in range(1, src.segment_ids[row].max() + 1):
            here, there = src.segment_ids[row] == segment, tgt.segment_ids[row] == segment
            seen.append(n := src.ids[row][here][0])
            assert src.ids[row][here].tolist() == [n] * (n % 10 + 1)
            assert src.segment_pos[row][here].tolist() == list(range(n % 10 + 1))
            assert tgt.frames[row][there].tolist() == [[n, n]] * (n % 4 + 1)
            assert tgt.segment_pos[row][there].tolist() == list(range(n % 4 + 1))
    assert sorted(seen) == [n for n in range(100) if n % 10 < 9]
    assert generator.num_dropped == 10
    assert ((src.segment_ids == 0) == (src.paddings == 1)).all()
    assert ((src.segment_ids == 0) == (src.ids == -1)).all()
    assert (src.segment_ids > 0).mean() > 0.85


FirstFit = tf.function(
    packing._FirstFit, [tf.TensorSpec(shape, tf.int32) for shape in ([None, 1], [])]
)


@hypothesis.given(st.lists(st.integers(1, 6), min_size=1, max_size=20))
def test_each_example_takes_the_first_row_with_room(lengths):
    rows, expected = collections.defaultdict(list), []
    for length in lengths:
        row = next(i for i in range(20) if sum(rows[i]) + length <= 6)
        expected.append([row, len(rows[row]) + 1, sum(rows[row])])
        rows[row].append(length)
    assert np.column_stack(FirstFit(np.c_[lengths], 6)).tolist() == expected


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"processor": Sequence}, "differ in shape. Give GenericInput dynamic_padding_dimensions"),
        ({"file_pattern": [("text:a", 1.0)]}, "set use_within_batch_mixing=True"),
        ({"batch_size": 32}, "Set bucket_batch_limit"),
        ({**BUCKETED, "packed_length": 8}, "only one bucket"),
    ],
)
def test_params_that_cannot_work_are_named(numbers, make, params, message):
    params = dict(params)
    with pytest.raises(ParamsError, match=message):
        make(params.pop("file_pattern", numbers), **params).Read(1)


class Lines(base_input_generator.BaseInputGeneratorFromFiles):
    def _DataSourceFromFilePattern(self, file_pattern):
        (records,), _ = generic_input.GenericInput(
            lambda record: ([record], 1), file_pattern=file_pattern, **self.CommonInputOpArgs()
        )
        return NestedMap(records=records)


class ReadsEarly(Lines):
    """As older Lingvo inputs do."""

    def __init__(self, params):
        super().__init__(params)
        self._batch = self._BuildDataSource()

    def _InputBatch(self):
        return self._batch


class ReadsTwice(Lines):
    def _DataSourceFromFilePattern(self, file_pattern):
        return [Lines._DataSourceFromFilePattern(self, file_pattern) for _ in range(2)]


@pytest.mark.parametrize("cls", [Lines, ReadsEarly])
def test_a_generator_works_in_a_session(numbers, cls):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        generator = cls.Params(file_pattern=[numbers], batch_size=50).Instantiate()
        records = generator.GetPreprocessedInputBatch().records
        assert sorted(map(int, [*session.run(records), *session.run(records)])) == list(range(100))


def test_the_cluster_can_ask_for_the_files_order(numbers):
    with cluster_factory.SetRequireSequentialInputOrder(True):
        generator = Lines.Params(file_pattern=numbers, batch_size=10).Instantiate()
        records = generator.GetPreprocessedInputBatch().records
    assert list(map(int, records.numpy())) == list(range(10))


@pytest.mark.parametrize(("cls", "message"), [(ReadsEarly, "only one"), (ReadsTwice, "twice")])
def test_subclasses_that_would_misread_are_refused(numbers, cls, message):
    with pytest.raises(ParamsError, match=message):
        cls.Params(file_pattern=numbers, batch_size=2).Instantiate().GetPreprocessedInputBatch()


def test_a_sequence_generator_need_not_read_files():
    class Synthetic(base_input_generator.BaseSequenceInputGenerator):
        def _InputBatch(self):
            return NestedMap(x=tf.zeros([self.InfeedBatchSize()]))

    class Own(base_input_generator.BaseSequenceInputGenerator):
        def Dataset(self):
            return tf.data.Dataset.from_tensor_slices({"x": [5, 6]})

    synthetic = Synthetic.Params(bucket_upper_bound=[1, 2], bucket_batch_limit=[6.0, 2.0])
    generator = synthetic.Instantiate()
    assert not generator.is_seekable and not generator.Summary()
    assert generator.GetPreprocessedInputBatch().x.shape == [6]
    generator = Own.Params().Instantiate()
    generator.Seek(1)
    assert generator.GetPreprocessedInputBatch().x == 6


def test_a_position_means_the_same_example_for_any_number_of_splits(numbers, make):
    expected = Numbers(make(numbers, bucket_batch_limit=[2]), 14)
    found, position = [], 0
    for splits, count in ((2, 2), (3, 1), (3, 2), (1, 1)):
        with cluster_factory.ForTestingWorker(gpus=splits):
            generator = make(numbers, bucket_batch_limit=[4 / 2])
        batches = generator.Read(count, position=position)
        assert len(batches[0].record) == 2 * splits
        found += [int(record) for batch in batches for record in batch.record]
        position = batches[-1].position
    assert found == expected
