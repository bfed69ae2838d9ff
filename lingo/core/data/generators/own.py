"""Input generators for a user's own `tf.data.Dataset` or NumPy arrays."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from lingo.core.data import order
from lingo.core.data.generators.base import BaseInputGenerator
from lingo.core.params import Count, ParamsError, Size
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError

_BYTES_BESIDE_A_TENSOR = 256
_PROBED_BATCHES = 8


class BaseDatasetInput(BaseInputGenerator):
    """Shuffles, batches and repeats the dataset of examples that a subclass's `Examples` gives.

    An epoch's last batch may be short. Resuming replays at most one epoch.
    """

    class Params(BaseInputGenerator.Params):
        batch_size: Size = 0
        shuffle_buffer_size: Size = 10000
        """The fewest examples that are held for shuffling. 1 keeps their order."""
        shuffle_megabytes: Count = 512
        """More are held, up to this size, since the examples may be sorted."""

        _IN_OLDER_RUNS = {"shuffle_megabytes": 0}

    def Examples(self) -> tf.data.Dataset:
        """One pass over the data, as dicts of tensors, in an order that is always the same."""
        raise NotImplementedError(f"{type(self).__name__} does not implement Examples.")

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        p, examples = self.params, self.Examples()
        where = f"{type(self).__name__}.Examples"
        if not isinstance(getattr(examples, "element_spec", None), dict):
            raise ParamsError(f"{where} must return a tf.data.Dataset of dicts, not {examples}.")
        if tf.get_static_value(examples.cardinality()) == tf.data.INFINITE_CARDINALITY:
            raise ParamsError(f"{where} must end. Leave out its repeat().")
        self._CheckNotBatched(examples)
        examples = examples.take(p.num_samples or -1)
        size = tf.constant(1 if once else p.shuffle_buffer_size, tf.int64)
        if not once and p.shuffle_buffer_size > 1:
            size = tf.maximum(size, _CountThatFits(examples, p.shuffle_megabytes << 20))

        @tf.autograph.experimental.do_not_convert
        def Epoch(number: tf.Tensor) -> tf.data.Dataset:
            return order.Shuffle(examples, size, self._seed, number).batch(p.batch_size)

        stream = order.Stretches(Epoch, position, 1 if once else None).prefetch(2)
        return order.RequireAny(examples, stream, f"{where} has no examples.")

    def _CheckNotBatched(self, examples: tf.data.Dataset) -> None:
        """Refuses a dataset that seems to be batched already, unless `batch_size` is 1."""
        specs = tf.nest.flatten(examples.element_spec)
        is_open = [isinstance(x, tf.TensorSpec) and x.shape.rank and not x.shape[0] for x in specs]
        if all(is_open) and self.params.batch_size > 1:
            raise ParamsError(
                f"{type(self).__name__}.Examples must give single examples, but its fields all "
                "start with an axis of unknown size, as those of batches do. Leave out its "
                "batch(). If they are examples, pad them to one shape, and state that with "
                "tf.ensure_shape."
            )


class BaseArrayInput(BaseInputGenerator):
    """Shuffled batches of the rows of the arrays that a subclass's `Arrays` gives.

    Names, shapes and dtypes are kept, except that float64 becomes the layer's dtype. The position
    counts examples, so a run resumes at once, and can with another batch size.
    """

    class Params(BaseInputGenerator.Params):
        batch_size: Size = 0

    def Arrays(self) -> Mapping[str, npt.ArrayLike]:
        """Arrays by name, each with a row for every example. It is called once."""
        raise NotImplementedError(f"{type(self).__name__} does not implement Arrays.")

    @functools.cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        """The checked result of `Arrays`, cut to `num_samples`, with float64 cast to `dtype`."""
        p, given = self.params, self.Arrays()
        where = f"{type(self).__name__}.Arrays"
        if not isinstance(given, Mapping):
            raise ParamsError(f"{where} must return a dict, not a {type(given).__name__}.")
        arrays = {name: np.asarray(given[name]) for name in sorted(given)}
        shapes = {name: array.shape for name, array in arrays.items()}
        counts = {shape[0] if shape else 0 for shape in shapes.values()}
        if len(counts) != 1 or 0 in counts:
            raise DataError(
                f"{where} gives the shapes {shapes}. Each array must have one row for each "
                "example, and at least one."
            )
        for name, array in arrays.items():
            rows = array[: p.num_samples or None]
            arrays[name] = rows.astype(p.dtype.as_numpy_dtype) if rows.dtype == float else rows
        return arrays

    @property
    def _count(self) -> int:
        return len(next(iter(self._arrays.values())))

    def Fingerprint(self) -> str:
        digest = hashlib.sha256()
        for array in self._arrays.values():
            is_text = array.dtype.kind in "OSU"  # The bytes of objects are their addresses.
            digest.update(repr(array.tolist()).encode() if is_text else array.tobytes())
        return f"{self._count:,} examples, sha256 {digest.hexdigest()[:16]}"

    def Summary(self) -> str:
        fields = (f"{name} {x.dtype.name}{list(x.shape[1:])}" for name, x in self._arrays.items())
        return f"{self._count:,} examples of {', '.join(fields)}"

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        size, tensors = self.params.batch_size, NestedMap(self._arrays).Transform(tf.constant)
        if once:
            indices = tf.data.Dataset.range(position, self._count)
        else:
            indices = order.ShuffledIndices(self._count, self._seed, position, repeat=True)

        def Batch(number: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, Any]:
            batch = tensors.Transform(lambda x: tf.gather(x, ids))
            return position + number * size + tf.size(ids, tf.int64), batch

        return indices.batch(size).enumerate().map(Batch).prefetch(2)


class GivenArrays(BaseArrayInput):
    """The arrays that a program handed to `lingo.Train`."""

    class Params(BaseArrayInput.Params):
        batch_size: Size = 32
        fields: dict[str, tuple[str, list[int | None]]] = {}
        """Each field's dtype and shape, so that the run can be served without the data."""
        _data: Any = None  # It is no param, so a run does not record it. Copies share it.

    def FieldSpecs(self) -> dict[str, tf.TensorSpec]:
        return _RecordedSpecs(self.params)

    def Arrays(self) -> Mapping[str, npt.ArrayLike]:
        arrays: Mapping[str, npt.ArrayLike] = _GivenData(self.params)
        return arrays


class GivenDataset(BaseDatasetInput):
    """The `tf.data.Dataset` that a program handed to `lingo.Train`."""

    class Params(BaseDatasetInput.Params):
        batch_size: Size = 32
        fields: dict[str, tuple[str, list[int | None]]] = {}
        """Each field's dtype and shape, so that the run can be served without the data."""
        _data: Any = None

    def FieldSpecs(self) -> dict[str, tf.TensorSpec]:
        return _RecordedSpecs(self.params)

    def Examples(self) -> tf.data.Dataset:
        def Narrowed(x: tf.Tensor) -> tf.Tensor:
            return tf.cast(x, self.params.dtype) if x.dtype == tf.float64 else x

        return _GivenData(self.params).map(lambda fields: tf.nest.map_structure(Narrowed, fields))

    def _CheckNotBatched(self, examples: tf.data.Dataset) -> None:
        """Checks nothing, since `InputFor` has already taken any batches apart."""

    def Fingerprint(self) -> str:
        """Hashes all the examples, in any order. If they are random, it only counts them."""
        examples = self.Examples()
        if examples.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise DataError("The dataset must end. Leave out its repeat().")
        count, digest = _Digest(examples)
        has_fixed_start = _Digest(examples.take(64)) == _Digest(examples.take(64))
        if has_fixed_start or _Digest(examples) == (count, digest):
            return f"{count:,} examples, digest {digest:016x}"
        return f"{count:,} examples that differ from pass to pass"


def _Digest(examples: tf.data.Dataset) -> tuple[int, int]:
    """The number of examples, and the sum of a hash of each."""

    def Add(total: tuple[tf.Tensor, tf.Tensor], fields: Any) -> tuple[tf.Tensor, tf.Tensor]:
        text = tf.strings.join([tf.io.serialize_tensor(x) for x in tf.nest.flatten(fields)])
        return total[0] + 1, total[1] + tf.strings.to_hash_bucket_fast(text, 2**40)

    count, digest = examples.reduce((np.int64(0), np.int64(0)), Add)
    return int(count), int(digest) % 2**64


def InputFor(data: Any, name: str) -> BaseInputGenerator.Params:
    """The input for a dict of arrays or a dataset of dicts. A pair stands for `data` and `label`.

    A dataset of batches is taken apart, and gives the input its batch size.
    """
    params: GivenArrays.Params | GivenDataset.Params
    if isinstance(data, tf.data.Dataset):
        _Fields(data.element_spec, f"Each element of {name}")
        params = GivenDataset.Params()
        if _IsBatched(data, name):
            params.batch_size = _BatchSize(data, name) or params.batch_size
            data = data.unbatch()
        is_pair = isinstance(data.element_spec, tuple)
        params._data = data.map(lambda *pair: _Fields(pair, name)) if is_pair else data
        specs = NestedMap.FromNestedDict(params._data.element_spec).FlattenItems()
        params.fields = {
            k: (x.dtype.name, list(x.shape)) for k, x in specs if x.shape.rank is not None
        }
    else:
        params = GivenArrays.Params()
        params._data = _Fields(data, name)
        arrays = {key: np.asarray(value) for key, value in params._data.items()}
        params.fields = {k: (tf.as_dtype(x.dtype).name, [*x.shape[1:]]) for k, x in arrays.items()}
    return params


def _RecordedSpecs(params: Any) -> dict[str, tf.TensorSpec]:
    return {
        key: tf.TensorSpec(shape, params.dtype if dtype == "float64" else dtype)
        for key, (dtype, shape) in params.fields.items()
    }


def _IsBatched(data: tf.data.Dataset, name: str) -> bool:
    """Whether all fields have a first axis of unknown size. Raises DataError if it cannot tell."""
    shapes = [spec.shape for spec in tf.nest.flatten(data.element_spec)]
    if any(shape.rank == 0 for shape in shapes):
        return False
    sizes = {shape[0] for shape in shapes if shape.rank}
    if not sizes:
        raise DataError(
            f"The fields of {name} have unknown shapes, so its elements could be examples or "
            "batches. Give each field its shape with tf.ensure_shape."
        )
    fixed = sizes - {None}
    if len(fixed) == 1:
        (size,) = fixed
        raise DataError(
            f"An element of {name} could be one example, or a batch of {size}: its fields all "
            "start with an axis of that size. If it is a batch, leave out drop_remainder=True, or "
            f"add .unbatch().batch({size}). If it is one example, add .batch(32)."
        )
    return not fixed


def _BatchSize(data: tf.data.Dataset, name: str) -> int:
    """Returns the first batch's size. Raises DataError if the sizes do not fit `batch(n)`."""
    first = data.take(_PROBED_BATCHES)
    elements = [[field.shape[0] for field in tf.nest.flatten(element)] for element in first]
    sizes = [field_sizes[0] for field_sizes in elements]
    are_full = len(set(sizes[:-1])) <= 1 and sizes[-1:] <= sizes[:1]
    if not are_full or any(len(set(field_sizes)) > 1 for field_sizes in elements):
        raise DataError(
            f"The elements of {name} could be batches, or examples of several lengths: their "
            "fields all start with an axis whose size varies. If they are batches, add "
            ".unbatch().batch(32). If they are examples, pad them to one length and add .batch(32)."
        )
    return int(sizes[0]) if sizes else 0


def _CountThatFits(examples: tf.data.Dataset, most_bytes: int) -> tf.Tensor:
    """How many of the first examples fit in so much memory."""

    def Size(fields: Any) -> tf.Tensor:
        tensors = tf.nest.flatten(fields, expand_composites=True)
        sizes = [tf.strings.length(tf.io.serialize_tensor(x)) for x in tensors]
        return tf.cast(tf.add_n(sizes), tf.int64) + len(sizes) * _BYTES_BESIDE_A_TENSOR

    totals = examples.scan(np.int64(0), lambda total, fields: (total + Size(fields), total))
    fitting = totals.take_while(lambda total: total < most_bytes)
    return fitting.reduce(np.int64(0), lambda count, _: count + 1)


def _Fields(data: Any, name: str) -> Mapping[str, Any]:
    """Returns `data` as a dict of fields. A pair becomes `data` and `label`."""
    if isinstance(data, tuple) and len(data) == 2:
        return {"data": data[0], "label": data[1]}
    if not isinstance(data, Mapping):
        raise DataError(
            f"{name} must be a dict of fields, or a pair (data, label), but is a "
            f"{type(data).__name__}."
        )
    return data


def _GivenData(params: Any) -> Any:
    if params._data is None:
        raise DataError(
            "This run was trained on data from Python, which it does not keep. Give that to "
            "lingo.Train again, as train_data."
        )
    return params._data
