"""CatalogueInput: batches of one set of a catalogue, from any position."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from lingo.core.data import order
from lingo.core.data.catalogue import run_sets
from lingo.core.data.catalogue.examples import (
    Example,
    Examples,
    Inspection,
    KeyOfParams,
    Normalized,
)
from lingo.core.data.catalogue.listing import Listing, Origin
from lingo.core.data.catalogue.splitting import HoldOut
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.data.readers.marks import TRAIN
from lingo.core.data.readers.problems import Problems
from lingo.core.params import Count, Probability, Size
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError, NamingFiles

MAX_VALUES_IN_GRAPH = 1 << 26
"""A longer array is read from the disk as it is needed."""


class CatalogueInput(BaseInputGenerator):
    """One set of the examples in a user's files. A subclass implements `List`, `Spec` and `Load`.

    The position counts examples, so a run resumes at once, and with any batch size.
    """

    class Params(BaseInputGenerator.Params):
        batch_size: Size = 32
        data_dir: str | None = None
        """The folder, or one file."""
        split: str = TRAIN
        """The set to read."""
        encoding: str | None = None
        """The encoding of its text files, which `--encoding` sets. None is UTF-8."""
        dev_share: Probability = 0.1
        """How much of the training data is held out as `dev`, if there is no such set."""
        split_seed: Count = 0
        """Decides which examples those are. The run's seed does not, so that runs compare."""
        group_columns: list[str] = ["group", "speaker", "patient", "client_id"]
        """A table's rows that agree in one of these columns stay in the same set."""

        _run_sets: run_sets.RunSets | None = None  # The trainer puts it here, and copies share it.

    NOUN: ClassVar[str] = "examples"
    """What messages call the examples."""
    LISTING_PARAMS: ClassVar[tuple[str, ...]] = ()
    """The names of the subclass's own params that `List` and `Inspect` read."""
    LISTING_LIMITS: ClassVar[tuple[str, ...]] = ()
    """Those of them that only refuse data and choose no example, so that a run may change them."""
    HAS_CLASSES: ClassVar[bool] = False
    """The labels are classes, so each keeps an example to train on when a dev set is held out."""
    SHUFFLES_ONE_PASS: ClassVar[bool] = True
    """Held-out sets are read in a shuffled order too, so that their start is a fair sample."""
    CHOOSING_PARAMS = (*BaseInputGenerator.CHOOSING_PARAMS, "split")

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self._failure: DataError | None = None

    # What a subclass implements.

    @classmethod
    def List(cls, listing: Listing) -> Iterable[tuple[Origin, Example]]:
        """Yields each example with its origin, as the listing's layouts give them."""
        raise NotImplementedError(f"{cls.__name__} does not implement List.")

    def Spec(self) -> Mapping[str, tf.TensorSpec]:
        """The shape and dtype of each field of one example. None is a length that varies."""
        raise NotImplementedError(f"{type(self).__name__} does not implement Spec.")

    def Load(self, example: Example, number: int, once: bool) -> Mapping[str, Any]:
        """The fields of an example, as NumPy values or text.

        Args:
            example: The example.
            number: How many were loaded before it. Seed any random changes with it.
            once: Whether it is for the one pass that evaluation makes.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement Load.")

    # What a subclass may replace.

    def Collate(self, loaded: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """Makes a batch of loaded examples. It stacks each field, filled up with zeros."""
        return {name: Stack([fields[name] for fields in loaded]) for name in loaded[0]}

    @classmethod
    def Inspect(cls, example: Example, params: Any) -> Inspection:
        """Checks an example once, or raises DataError. Its content is its text and files' bytes."""
        digests = b"".join(map(FileDigest, example.files))
        return Inspection(Normalized(example.text).encode("utf-8", "surrogatepass") + digests)

    @classmethod
    def FindCopies(cls, examples: Iterable[Example]) -> Iterable[tuple[int, int]]:
        """Yields the positions of each pair of copies whose `content` differs."""
        return ()

    def Check(self, example: Example) -> None:
        """Raises DataError if an example does not suit these params."""

    def TrainingPass(self) -> np.ndarray | None:
        """The indices of the examples in a pass of training, if some are in it more than once."""
        return None

    @property
    def batches_per_epoch(self) -> int:
        """How many batches of training read every example. With packing, it is an upper bound."""
        repeated = self.TrainingPass()
        return -(-len(self.examples if repeated is None else repeated) // self.params.batch_size)

    def Describe(self) -> str:
        """What the summary says of the set, after its size and source."""
        return ""

    @classmethod
    def Layout(cls, p: Any) -> str:
        """Describes the expected data, as the end of the sentence "--data_dir must hold ..."."""
        return f"the {cls.NOUN}"

    @classmethod
    def HoldOutRule(cls, p: Any) -> HoldOut:
        """How a dev set is held out, where the data has none."""
        return HoldOut()

    # What a subclass inherits.

    @classmethod
    def Catalogue(cls, p: Any) -> run_sets.Catalogue:
        """All the sets at `p.data_dir`."""
        sets: run_sets.RunSets = p._run_sets or run_sets.RunSets(p)
        return sets.Open(p)

    @classmethod
    def ExamplesFor(cls, p: Any) -> Examples:
        """For `ProposeParams`: returns the valid examples that an input with `p` reads."""
        return cls._Limited(cls.Catalogue(p), p)

    @classmethod
    def ProposeWholePass(cls, p: Any, batches: int | None = None) -> Iterator[tuple[str, Any]]:
        """For the end of `ProposeParams`: raises the steps of model `p` to one pass, if fewer.

        A caller that has built the input gives its `batches_per_epoch` as `batches`, which saves
        building it again. A run that began in format 1 keeps its length.
        """
        if not p.train.max_steps or cls.Catalogue(p.input).inventory.is_format_1:
            return
        try:
            batches = batches or p.input.Instantiate().batches_per_epoch
        except DataError:  # The task reports these faults, together with those that it finds.
            return
        steps = -(-batches // p.train.accumulation_steps)
        if steps > p.train.max_steps:
            yield "task.train.max_steps", steps

    @classmethod
    def _Limited(cls, catalogue: run_sets.Catalogue, p: Any) -> Examples:
        whole = catalogue.Set(p.split)
        if catalogue.inventory.is_format_1 and 0 < p.num_samples < len(whole):
            span = len(whole) if cls._SAMPLED_EVENLY_IN_FORMAT_1 else p.num_samples
            return whole.Take(np.arange(p.num_samples) * span // p.num_samples)
        return whole.Sample(p.num_samples)

    @functools.cached_property
    def catalogue(self) -> run_sets.Catalogue:
        return self.Catalogue(self.params)

    @functools.cached_property
    def examples(self) -> Examples:
        """The examples that this input reads. The first access checks the data."""
        self.CheckAll()
        return self._Limited(self.catalogue, self.params)

    def CheckAll(self, check: Callable[[Example], None] | None = None) -> None:
        """Raises one DataError that lists every fault. A training input checks all the sets.

        Args:
            check: A further check, which is called for each example that passes `Check`.
        """
        catalogue, split = self.catalogue, self.params.split
        problems = catalogue.inventory.problems.Copy()
        if check or self._Implements(CatalogueInput, "Check"):
            sets = [catalogue.Set(split)]
            if split == TRAIN:
                sets += catalogue.Others(split)
            for example in (
                x for examples in sets for x in examples.Tracked(f"Checking {self.NOUN}")
            ):
                try:
                    self.Check(example)
                    if check:
                        check(example)
                except DataError as error:
                    problems.Add(example.Fault(error))
        problems.Raise()

    def LoadChecked(self, example: Example, number: int, once: bool) -> Mapping[str, Any]:
        """`Load`, or a DataError that names the example if its fields do not fit `Spec`."""
        subject = f"{example.path}: " if example.files else ""
        try:
            fields = self.Load(example, number, once)
        except DataError as error:
            raise DataError(example.Fault(NamingFiles(error, example.files))) from None
        except (ValueError, OSError, EOFError) as error:  # Parsers raise these for a bad file.
            if not example.files:
                raise
            cause = f"{type(self).__name__}.Load raises {type(error).__name__}: {error}"
            raise DataError(example.Fault(subject + cause)) from error
        # Another `Collate` may reshape the fields, or make them from others.
        is_stacked = not self._Implements(CatalogueInput, "Collate")
        for name, spec in self._specs.items():
            if name not in fields:
                continue
            value = np.asarray(fields[name])
            if is_stacked and not spec.shape.is_compatible_with(value.shape):
                fault = f"has the shape {list(value.shape)}, but must have {spec.shape.as_list()}"
            elif value.dtype.kind == "f" and not np.isfinite(value).all():
                fault = "holds NaN or infinity"
            else:
                continue
            raise DataError(example.Fault(f"{subject}its {name} {fault}."))
        return fields

    @functools.cached_property
    def _specs(self) -> Mapping[str, tf.TensorSpec]:
        return self.Spec()

    def _CheckFilesLoad(self) -> None:
        """Loads each example once, if they are files that no `Inspect` has parsed.

        A training input checks all the sets. The cache remembers that they passed.
        """
        is_inspected = type(self).Inspect.__code__ is not CatalogueInput.Inspect.__code__
        if is_inspected or not any(example.files for example in self.examples.Sample(1)):
            return
        sets = [self.examples]
        if self.params.split == TRAIN:
            sets += self.catalogue.Others(TRAIN)

        def LoadAll() -> list[dict[str, Any]]:
            problems = Problems()
            for examples in sets:
                for example in examples.Tracked(f"Loading {self.NOUN}"):
                    try:
                        self.LoadChecked(example, 0, True)
                    except DataError as error:
                        problems.Add(error)
            problems.Raise()
            return []

        self.examples.Prepared([KeyOfParams(self.params), [x.digest for x in sets]], {}, LoadAll)

    def FieldSpecs(self) -> dict[str, tf.TensorSpec]:
        return dict(self.Spec())

    def Fingerprint(self) -> str:
        return f"{len(self.examples):,} {self.NOUN}, sha256 {self.examples.digest[:16]}"

    def Summary(self) -> str:
        catalogue, split = self.catalogue, self.params.split
        origin = "held out from" if catalogue.IsDrawn(split) else "from"
        size = f"{self._Size()} {origin} {catalogue.Source(split)}"
        notes = [", ".join(filter(None, [size, self.Describe()]))]
        if left_out := catalogue.CountLeftOut(split):
            others = "held-out ones" if split == TRAIN else "what the network was trained on before"
            notes.append(
                f"Left out {left_out:,} {self.NOUN} that are copies of {others}, or in a group "
                "with them"
            )
        if split == TRAIN:
            if catalogue.splits == [TRAIN] and self.params.dev_share:
                notes.append(
                    f"There are too few different {self.NOUN}, or groups of them, to hold any out"
                )
                if catalogue.inventory.has_groups:
                    notes.append("If a group may be on both sides, set input.group_columns=[]")
            notes += [note.removesuffix(".") for note in catalogue.inventory.notes]
        return ". ".join(notes)

    def _Size(self) -> str:
        return f"{len(self.examples):,} {self.NOUN}"

    # Batches.

    def Order(self, position: int, once: bool) -> tf.data.Dataset:
        """`(position after it, indices of its examples)` for each batch from `position` on."""
        count, repeated = len(self.examples), None if once else self.TrainingPass()
        if repeated is None or len(repeated) == count:
            return self._OrderOf(count, position, once, shuffled=self.SHUFFLES_ONE_PASS or not once)
        gather = Gatherer(repeated)
        batches = self._OrderOf(len(repeated), position, once, shuffled=True)
        return batches.map(lambda end, indices: (end, gather(indices)))

    @tf.autograph.experimental.do_not_convert
    def _OrderOf(self, count: int, position: int, once: bool, shuffled: bool) -> tf.data.Dataset:
        size = self.params.batch_size
        if shuffled:
            indices = order.ShuffledIndices(count, self._seed, position, repeat=not once)
        else:
            indices = tf.data.Dataset.range(position, count)
        batches = indices.batch(size, drop_remainder=not once).enumerate()
        return batches.map(lambda n, ids: (position + n * size + tf.size(ids, tf.int64), ids))

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        specs, examples = dict(self._specs), self.examples
        self._CheckFilesLoad()
        # A classifier's reports name each example by one of these fields.
        adds_names = self.HAS_CLASSES and not specs.keys() & {"sample_ids", "text"}
        if adds_names:
            specs["sample_ids"] = tf.TensorSpec([], tf.string)

        def LoadBatch(end: np.int64, indices: np.ndarray) -> list[np.ndarray]:
            chosen = list(examples.Take(indices))
            numbered = enumerate(chosen, int(end) - len(indices))
            try:
                batch = self.Collate([self.LoadChecked(x, number, once) for number, x in numbered])
            except DataError as error:  # A file has changed since the check.
                self._failure = error
                raise
            if adds_names:
                names = [x.name or (x.files[0] if x.files else x.text) for x in chosen]
                batch["sample_ids"] = Stack(names)
            return [np.asarray(batch[k], spec.dtype.as_numpy_dtype) for k, spec in specs.items()]

        @tf.autograph.experimental.do_not_convert
        def Batch(end: tf.Tensor, indices: tf.Tensor) -> tuple[tf.Tensor, NestedMap]:
            dtypes = [spec.dtype for spec in specs.values()]
            fields = tf.numpy_function(LoadBatch, [end, indices], dtypes, stateful=False)
            batch = NestedMap()
            for (name, spec), field in zip(specs.items(), tf.nest.flatten(fields), strict=True):
                batch.Set(name, tf.ensure_shape(field, indices.shape.concatenate(spec.shape)))
            return end, batch

        return self.Order(position, once).map(Batch).prefetch(2)

    @contextlib.contextmanager
    def ExplainingErrors(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OutOfRangeError:
            raise
        except tf.errors.OpError as error:
            if self._failure:
                raise self._failure from None
            if "IteratorGetNext" in error.message:  # A file may have changed since the check.
                problems, params = Problems(), run_sets.ListingParams(self.params)
                for example in self.examples.Tracked("Looking for the cause"):
                    try:
                        self.Inspect(example, params)
                    except DataError as fault:
                        problems.Add(example.Fault(fault))
                problems.Raise()
            raise

    # Runs of format 1 stored no sets, but a digest of the training set.
    # See docs/internals/architecture.md.

    _SAMPLED_EVENLY_IN_FORMAT_1: ClassVar[bool] = False  # Or else `num_samples` were the first.

    def HadFingerprintInFormat1(self, fingerprint: str) -> bool:
        digest = hashlib.sha256()
        for part in self._ContentInFormat1():
            digest.update(part)
        return fingerprint.endswith(f"sha256 {digest.hexdigest()[:16]}")

    def _ContentInFormat1(self) -> Iterable[bytes]:
        return ()


def FileDigest(path: str) -> bytes:
    """The SHA-256 of a file's bytes."""
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def Stack(values: Sequence[Any], fill: float = 0) -> np.ndarray:
    """One array of numbers, arrays or texts, each filled up to the largest shape among them.

    >>> Stack([[1, 2], [3]]).tolist(), Stack(["é", "b"]).tolist()
    ([[1, 2], [3, 0]], [b'\\xc3\\xa9', b'b'])
    """
    rows = [np.asarray(value) for value in values]
    is_text = any(row.dtype.kind in "US" for row in rows)
    shape = [len(rows), *np.max([row.shape for row in rows], axis=0).astype(int)]
    dtype = object if is_text else np.result_type(*{row.dtype for row in rows})
    batch = np.full(shape, b"" if is_text else fill, dtype)
    for number, row in enumerate(rows):
        encoded = np.char.encode(row, "utf-8", "backslashreplace") if row.dtype.kind == "U" else row
        batch[number, ...][tuple(map(slice, row.shape)) or ...] = encoded
    return batch


def Gatherer(array: np.ndarray) -> Callable[[tf.Tensor], tf.Tensor]:
    """A function that gives a flat array's values at some indices, within a `tf.data` pipeline."""
    if len(array) <= MAX_VALUES_IN_GRAPH:
        return functools.partial(tf.gather, tf.constant(array))
    return lambda indices: tf.ensure_shape(
        tf.numpy_function(array.__getitem__, [indices], array.dtype, stateful=False), indices.shape
    )
