"""A user's own Dataset or arrays."""

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_input_generator
from lingo.core.data.generators import own
from lingo.core.data.generators.base import Cursor
from lingo.errors import UserError

ARRAYS = {"id": np.arange(10), "x": np.arange(20).reshape(10, 2) / 2, "word": list("abcdefghij")}


def Arrays(arrays=ARRAYS, **params):
    class Input(base_input_generator.BaseArrayInput):
        def Arrays(self):
            return arrays

    return Input.Params(batch_size=4, random_seed=0, **params).Instantiate()


def Dataset(change=lambda rows: rows, **params):
    class Input(base_input_generator.BaseDatasetInput):
        def Examples(self):
            return change(tf.data.Dataset.from_tensor_slices(ARRAYS))

    return Input.Params(batch_size=4, random_seed=0, **params).Instantiate()


def Read(generator, count, position=0):
    generator.Seek(position)
    return [
        (generator.GetPreprocessedInputBatch().id.numpy().tolist(), generator.position)
        for _ in range(count)
    ]


def OnePass(generator):
    return [batch["id"].tolist() for _, batch in generator.Stream(0, True).as_numpy_iterator()]


@pytest.mark.parametrize("make", [Arrays, Dataset])
def test_epochs_are_shuffled_anew_and_resume_anywhere(make):
    whole = Read(make(), 8)
    ids = [i for batch, _ in whole for i in batch]
    assert sorted(ids[:10]) == sorted(ids[10:20]) == list(range(10))
    assert ids[:10] != ids[10:20]
    for i in (1, 3, 4):
        assert Read(make(), 8 - i, whole[i - 1][1]) == whole[i:]
    assert Read(make(), 1, 10**6 * whole[3][1]), "It should not replay all that came before."


@pytest.mark.parametrize("make", [Arrays, Dataset])
def test_one_pass_is_in_order_with_a_short_last_batch(make):
    assert OnePass(make()) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert OnePass(make(num_samples=5)) == [[0, 1, 2, 3], [4]]


def test_a_buffer_of_one_keeps_the_order_and_ragged_examples_pass():
    def Ragged(row):
        return row | {"ragged": tf.ragged.range([row["id"]])}

    generator = Dataset(lambda rows: rows.map(Ragged), shuffle_buffer_size=1)
    assert Read(generator, 1)[0][0] == [0, 1, 2, 3]


def test_a_sorted_dataset_is_shuffled_whole_if_it_fits():
    def FirstIds(**params):
        rows = tf.data.Dataset.from_tensor_slices({"id": np.arange(1000)})
        return Read(Dataset(lambda _: rows, shuffle_buffer_size=10, **params), 1)[0][0]

    assert max(FirstIds(shuffle_megabytes=0)) < 14 <= max(FirstIds())


def test_arrays_keep_their_names_and_types():
    batch = Arrays().GetPreprocessedInputBatch()
    assert (batch.id.dtype, batch.x.dtype) == (tf.int64, tf.float32)
    assert batch.x.numpy().tolist() == ARRAYS["x"][batch.id.numpy()].tolist()
    assert batch.word.numpy().tolist() == [ARRAYS["word"][i].encode() for i in batch.id.numpy()]
    assert Arrays().Summary().startswith("10 examples of id int64[], word")
    assert Arrays().Fingerprint() == Arrays(dict(reversed(ARRAYS.items()))).Fingerprint()
    assert Arrays().Fingerprint() != Arrays(ARRAYS | {"word": list("abcdefghiz")}).Fingerprint()


@pytest.mark.parametrize(
    ("make", "given", "message"),
    [
        (Arrays, {"x": [1, 2], "y": [1]}, "one row for each example"),
        (Arrays, {"x": []}, "at least one"),
        (Arrays, ([1], [2]), "must return a dict"),
        (Dataset, lambda rows: rows.repeat(), "Leave out its repeat"),
        (Dataset, lambda rows: rows.batch(2), "Leave out its batch"),
        (Dataset, lambda rows: rows.take(0), "has no examples"),
        (Dataset, lambda rows: rows.enumerate(), "Dataset of dicts"),
    ],
)
def test_data_that_cannot_be_batched_is_refused(make, given, message):
    with pytest.raises(UserError, match=message):
        make(given).GetPreprocessedInputBatch()


@pytest.mark.parametrize("column", [[0.0, 3.5, 0.0, 71.2], ["", "light", "heavy", ""]])
def test_a_column_named_weight_is_data_like_any_other(column):
    generator = Arrays({"id": np.arange(4), "weight": column})
    assert generator.CountExamples(generator.GetPreprocessedInputBatch()) == 4


def test_examples_of_several_lengths_are_not_taken_apart_as_batches():
    texts = tf.data.Dataset.range(1, 7).map(lambda n: {"ids": tf.range(n)})
    with pytest.raises(UserError, match="could be batches, or examples of several lengths"):
        own.InputFor(texts, "train_data")
    assert own.InputFor(texts.padded_batch(4, {"ids": [6]}), "train_data").batch_size == 4


def test_no_stream_runs_with_the_tuning_thread_that_is_slow_to_stop():
    cursor = Cursor()
    pairs = tf.data.Dataset.range(3).map(lambda n: (n + 1, n), tf.data.AUTOTUNE)
    cursor.Open(pairs.prefetch(tf.data.AUTOTUNE), 0)
    assert [int(cursor.Next()) for _ in range(3)] == [0, 1, 2]
    assert cursor._dataset.options().autotune.enabled is False
