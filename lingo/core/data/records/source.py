"""Lingvo's file patterns, and the source that reads any epoch of the files that one names."""

from __future__ import annotations

import functools
import glob
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core.data import inline, order
from lingo.core.data.options import Options
from lingo.core.data.records.formats import FORMATS, Format, RecordFile
from lingo.core.params import ParamsError
from lingo.errors import DataError, Suggest

VERIFIED_BYTES = 1 << 30
"""How much of a source has its checksums verified beforehand. The rest is verified when read."""

_MAX_FILES_NAMED = 20


class Pattern(NamedTuple):
    """One of a pattern's comma-separated parts."""

    format: Format
    text: str

    def Paths(self) -> list[Path]:
        """The files that it names, sorted, of which there is at least one."""
        text = os.fspath(Path(self.text).expanduser())
        if os.path.isfile(text):  # noqa: PTH113 (A name that is too long raises in Path.)
            return [Path(text)]
        if sharded := re.fullmatch(r"(.*)@([1-9]\d{0,4})(\.[^/]*)?", text):
            return _Shards(sharded[1], int(sharded[2]), sharded[3] or "")
        # Unlike Path.glob, this passes over hidden files, such as those that macOS leaves.
        found = map(Path, sorted(glob.glob(text, recursive=True)))  # noqa: PTH207
        if paths := [path for path in found if path.is_file()]:
            return paths
        raise DataError(f"No file matches {self.text}.{_PatternAdvice(text)}")


def ParsePattern(file_pattern: str) -> list[Pattern]:
    """The parts of a pattern. One that has no type takes that of the part before it."""
    name, _, rest = file_pattern.strip().partition(":")
    if name not in FORMATS:
        kinds = " or ".join(f"{kind}:" for kind in FORMATS)
        raise ParamsError(
            f"file_pattern must be {kinds} and then a path or glob, but is {file_pattern!r}."
        )
    if os.path.isfile(rest):  # noqa: PTH113 (Its name may have a comma.)
        return [Pattern(FORMATS[name], rest)]
    patterns = []
    for part in filter(None, map(str.strip, rest.split(","))):
        prefix, _, text = part.partition(":")
        name, text = (prefix, text) if prefix in FORMATS else (name, part)
        patterns.append(Pattern(FORMATS[name], text))
    if not patterns:
        raise ParamsError(f"file_pattern {file_pattern!r} needs a path or glob after its type.")
    return patterns


def _Shards(stem: str, count: int, suffix: str) -> list[Path]:
    paths = [Path(f"{stem}-{i:05d}-of-{count:05d}{suffix}") for i in range(count)]
    if missing := [path for path in paths if not path.is_file()]:
        raise DataError(
            f"{stem}@{count}{suffix} lacks {len(missing)} of its {count} shards. The first is "
            f"{missing[0]}."
        )
    return paths


def _PatternAdvice(text: str) -> str:
    """Returns a hint for the error about a pattern that matches no file, or ""."""
    path = Path(text)
    if re.match(r"\w+:/", text):
        return " Only local files are read: copy or mount the data."
    if os.path.isdir(text):  # noqa: PTH112
        return f" It is a folder: for the files in it, write {path / '*'}."
    if os.path.isdir(path.parent):  # noqa: PTH112
        return Suggest(path.stem, (other.stem for other in path.parent.glob("*")))
    return "" if re.search(r"[*?[]", str(path.parent)) else f" There is no folder {path.parent}."


class Source:
    """This replica's share of the first `num_samples` records of some files."""

    def __init__(self, patterns: Sequence[Pattern], options: Options, seed: int) -> None:
        self.format = patterns[0].format.WithEncoding(options.encoding)
        self.name = ",".join(pattern.text for pattern in patterns)
        if any(pattern.format is not patterns[0].format for pattern in patterns):
            raise ParamsError(f"To mix the types of {self.name}, give each pattern a weight.")
        self._options, self._seed = options, seed
        paths = [path for pattern in patterns for path in pattern.Paths()]
        self.files = _CheckAll(self.format, paths, VERIFIED_BYTES)
        self.total = sum(file.count for file in self.files)
        if not self.total:
            raise DataError(f"{self.name} has no {self.format.UNIT}.")
        self._used = min(self.total, options.num_samples or self.total)
        self.count = len(range(options.input_replica_id, self._used, options.num_input_replicas))

    def Fingerprint(self) -> str:
        contents = [(file.count, file.digest) for file in self.files]
        digest = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
        return f"{self._used:,} {self.format.UNIT}, checksum {digest}"

    def Summary(self) -> str:
        part = f"the first {self._used:,} (num_samples) of " if self._used < self.total else ""
        files = f"{len(self.files):,} files, " if len(self.files) > 1 else ""
        return f"{part}{self.total:,} {self.format.UNIT} in {files}{self.name}"

    def CheckAgain(self) -> None:
        """Raises DataError if any record is damaged, or a file is no longer what it was."""
        now = _CheckAll(self.format, [file.path for file in self.files], float("inf"))
        if changed := [new.path for old, new in zip(self.files, now, strict=True) if old != new]:
            raise DataError(f"{changed[0]} has changed while it was being read.")

    def Records(self, file: RecordFile) -> tf.data.Dataset:
        """All of one file's records."""
        return self.format.Read(os.fsencode(file.path), file.compression, file.needs_python)

    def InOrder(self, width: int = 1) -> tf.data.Dataset:
        """An epoch that is not shuffled, from `width` files at a time."""
        return self._Read(tf.range(len(self.files)), width)

    def Epochs(self, numbers: tf.data.Dataset) -> tf.data.Dataset:
        """Returns an epoch of records for each of `numbers`, shuffled by number and seed."""
        o = self._options
        if o.require_sequential_order:
            return numbers.flat_map(lambda _: self.InOrder())
        if self.count > o.file_buffer_size:
            return numbers.flat_map(self._ThroughBuffer)
        # It all fits in the buffer, and opening the files for each epoch would be most of the work.
        whole = self.InOrder().batch(self.count)
        pairs = whole.flat_map(
            lambda records: tf.data.Dataset.zip(
                tf.data.Dataset.from_tensors(records).repeat(), numbers
            )
        )
        return inline.Map(self._Permuted, pairs.element_spec)(pairs).unbatch()

    def From(self, start: tf.Tensor) -> tf.data.Dataset:
        """The records of epoch after epoch, less the first `start`."""
        numbers = tf.data.Dataset.range(start // self.count, 2**62)
        return self.Epochs(numbers).skip(start % self.count)

    def _Permuted(self, records: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        return tf.gather(records, order.Permutation(self.count, self._seed, number))

    def _ThroughBuffer(self, number: tf.Tensor) -> tf.data.Dataset:
        o = self._options
        records = self._Read(
            order.Permutation(len(self.files), self._seed, number), o.file_parallelism
        )
        return order.Shuffle(records, o.file_buffer_size, self._seed, number)

    def _Read(self, file_numbers: tf.Tensor, width: int) -> tf.data.Dataset:
        """Returns this replica's records of the numbered files, reading `width` files in turn."""
        o = self._options
        starts = np.cumsum([0] + [file.count for file in self.files[:-1]])
        columns = (
            [os.fsencode(file.path) for file in self.files],
            [file.compression for file in self.files],
            starts,
        )
        in_python = any(file.needs_python for file in self.files)

        def Open(path: tf.Tensor, compression: tf.Tensor, start: tf.Tensor) -> tf.data.Dataset:
            records = self.format.Read(path, compression, in_python)
            if self._used < self.total:
                records = records.take(tf.maximum(self._used - start, 0))
            if (replicas := o.num_input_replicas) > 1:
                # By the record's place in the files, so that shards are disjoint whatever the seed.
                records = records.shard(replicas, (o.input_replica_id - start) % replicas)
            return records

        files = tf.data.Dataset.from_tensor_slices(
            tuple(tf.gather(column, file_numbers) for column in columns)
        )
        records = files.interleave(Open, cycle_length=min(width, len(self.files)))
        # A file that shrinks meanwhile must not pass for a short epoch, or loop as an empty one.
        return records.apply(tf.data.experimental.assert_cardinality(self.count))


def _CheckAll(form: Format, paths: Sequence[Path], budget: float) -> list[RecordFile]:
    """Checks every file, so that one message names all that are bad."""
    files, faults = [], []
    for path in paths:
        try:
            stat = path.stat()
            budget -= stat.st_size
            version = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns)
            files.append(_Check(form, path.absolute(), version, verify=budget >= 0))
        except DataError as error:
            faults.append(str(error))
        except OSError as error:
            faults.append(f"Cannot read {path}: {error.strerror}.")
    if len(faults) > _MAX_FILES_NAMED:
        faults[_MAX_FILES_NAMED:] = [f"And {len(faults) - _MAX_FILES_NAMED:,} more files."]
    if faults:
        raise DataError("\n".join(faults))
    return files


@functools.lru_cache(1 << 16)  # An evaler and a decoder each have a generator for the same set.
def _Check(form: Format, path: Path, version: object, *, verify: bool) -> RecordFile:
    file = form.Survey(path)
    if verify:
        form.Verify(file)
    return file
