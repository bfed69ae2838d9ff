"""Streams the user's files through a task's handler, a batch at a time."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core.data.readers import folders
from lingo.core.model.predict_handler import OutputFile, PredictHandler, RunSubgraph
from lingo.core.runtime import tf_errors
from lingo.core.serving.outputs import OutputWriter
from lingo.errors import DataError, UserError

_log = logging.getLogger(__name__)


class _Example(NamedTuple):
    name: str
    stem: Path
    """Its outputs' path within their folder, without a suffix."""
    value: Any


class Prediction:
    """One pass over some inputs. A bad one is logged and counted, and the rest go on.

    Args:
        handler: The task's.
        inputs: Files and folders.
        prompts: Texts.
        output_dir: Where results that are files go. If one would replace a file that lingo did not
            write, `Lines` raises a UserError before it writes any.
        arrays: Inputs that are in memory already.
    """

    def __init__(
        self,
        handler: PredictHandler,
        inputs: Sequence[Path],
        prompts: Sequence[str] = (),
        output_dir: Path | None = None,
        arrays: Iterable[Any] = (),
    ) -> None:
        if output_dir and handler.output_files == "never":
            raise UserError(
                "--output_dir has no effect: this model's results are not files. They are the "
                "lines on standard output, which `> results.jsonl` keeps."
            )
        if not output_dir and handler.output_files == "required":
            raise UserError("This model's results are files. Name their folder with --output_dir.")
        self.failures = 0
        self.first_failure = ""
        self._handler = handler
        self._output_dir = output_dir
        self._given = [_Example(t, Path("prompt"), handler.ReadPrompt(t)) for t in prompts]
        for index, array in enumerate(arrays):
            name = f"arrays[{index}]"
            example = handler.ReadArray(np.asarray(array), name)
            self._given.append(_Example(name, Path(f"array_{index}"), example))
        self._files = [pair for path in inputs for pair in self._Find(path)]
        self._taken: set[str] = set()
        for path, _ in self._files if output_dir else ():
            self._taken.add(_Identity(path))
            with contextlib.suppress(UserError, OSError):  # Reading it will say what is wrong.
                self._taken.update(map(_Identity, handler.OtherFiles(path)))
        self._tries: collections.Counter[Path] = collections.Counter()
        self._writer = OutputWriter("--output_dir")
        self._has_checked_outputs = False

    def Lines(self, run: RunSubgraph) -> Iterator[dict[str, Any]]:
        """A result for each good input, in order."""
        examples = itertools.chain(self._given, self._Read())
        while batch := list(itertools.islice(examples, self._handler.batch_size)):
            for example, result in self._Predict(batch, run):
                yield {"input": example.name, **self._WriteFiles(example, result)}

    def _Find(self, path: Path) -> list[tuple[Path, Path]]:
        """Each input file, and its path within the folder that the user named."""
        if not path.is_dir():
            return [(path, Path(path.name))]
        try:
            found, strays = folders.Find(path, self._handler.Accepts)
        except DataError as error:
            self._Fail(str(error))
            return []
        if self._output_dir and path.resolve() in (outputs := self._output_dir.resolve()).parents:
            found = [file for file in found if outputs not in file.resolve().parents]
        if not found:
            self._Fail(f"{path}: it holds no file of a kind that this model reads.")
        elif strays:
            _log.info("Passing over %d other file(s) in %s, as %s.", len(strays), path, strays[0])
        return [(file, file.relative_to(path)) for file in found]

    def _Read(self) -> Iterator[_Example]:
        for path, relative in self._files:
            try:
                path.stat()  # So that no handler need word the commonest mistake.
                for name, value in self._handler.Read(path):
                    yield _Example(name, self._Stem(relative, value), value)
            except UserError as error:
                self._Fail(str(error))
            except OSError as error:
                self._Fail(f"{path}: {tf_errors.Reason(error)}.")

    def _Stem(self, path: Path, example: Any) -> Path:
        # It may be a cell of the user's table, which must not lead out of the output's folder.
        name = Path(self._handler.OutputName(example) or "")
        if parts := [part for part in name.parts if part not in ("..", name.anchor)]:
            return path.parent.joinpath(*parts)
        return self._WithoutSuffix(path)

    def _WithoutSuffix(self, path: Path) -> Path:
        own = [suffix for suffix in self._handler.suffixes if path.name.lower().endswith(suffix)]
        length = max(map(len, own), default=len(path.suffix))
        return path.with_name(path.name[: len(path.name) - length] or path.name)

    def _Predict(
        self, batch: list[_Example], run: RunSubgraph
    ) -> Iterable[tuple[_Example, Mapping[str, Any]]]:
        try:
            results = list(self._handler.Predict([example.value for example in batch], run))
        except (UserError, tf.errors.InvalidArgumentError) as error:
            if len(batch) == 1:
                self._Fail(f"{batch[0].name}: {tf_errors.Reason(error)}")
                return []
            return [pair for example in batch for pair in self._Predict([example], run)]
        return zip(batch, results, strict=True)

    def _WriteFiles(self, example: _Example, result: Mapping[str, Any]) -> dict[str, Any]:
        """The result, with the path of each of its files in the file's place."""
        outputs = {key: value for key, value in result.items() if isinstance(value, OutputFile)}
        if not self._output_dir:
            return {key: value for key, value in result.items() if key not in outputs}
        if outputs and not self._has_checked_outputs:
            # Only a result shows which suffixes the model's files have.
            self._CheckAllOutputs(self._output_dir, [file.suffix for file in outputs.values()])
            self._has_checked_outputs = True
        paths = self._Claim(self._output_dir / example.stem, outputs)
        self._writer.Write({paths[key]: file.write for key, file in outputs.items()})
        return {**result, **{key: str(path) for key, path in paths.items()}}

    def _CheckAllOutputs(self, folder: Path, suffixes: Sequence[str]) -> None:
        """Refuses the folder if the output of any input has the name of a file of the user's."""
        if not folder.is_dir():
            return
        stems = (folder / stem for stem in self._AllStems())
        paths = (stem.with_name(stem.name + suffix) for stem in stems for suffix in suffixes)
        # An output that has an input's name gets a number, and so replaces nothing.
        self._writer.RefuseForeign(path for path in paths if _Identity(path) not in self._taken)

    def _AllStems(self) -> Iterator[Path]:
        """The stem of every example. It reads the inputs only if the names are inside them."""
        yield from (example.stem for example in self._given)
        names_its_outputs = type(self._handler).OutputName is not PredictHandler.OutputName
        for path, relative in self._files:
            if not names_its_outputs:
                yield self._WithoutSuffix(relative)
            elif path.is_file():  # A pipe can be read only once.
                with contextlib.suppress(UserError, OSError):  # _Read will say what is wrong.
                    yield from (self._Stem(relative, x) for _, x in self._handler.Read(path))

    def _Claim(self, stem: Path, outputs: Mapping[str, OutputFile]) -> dict[str, Path]:
        """Paths that are neither the user's nor another output's: `a.txt`, or else `a-2.txt`."""
        while True:
            self._tries[stem] += 1
            name = stem.name + (f"-{self._tries[stem]}" if self._tries[stem] > 1 else "")
            paths = {key: stem.with_name(name + file.suffix) for key, file in outputs.items()}
            identities = set(map(_Identity, paths.values()))
            is_foreign = any(map(self._writer.IsForeign, paths.values()))
            if self._taken.isdisjoint(identities) and not is_foreign:
                self._taken |= identities
                return paths

    def _Fail(self, message: str) -> None:
        self.failures += 1
        self.first_failure = self.first_failure or message
        _log.error("%s", message)


def _Identity(path: Path) -> str:
    """The same for two spellings of a file, even on a disk that ignores case and accents' form."""
    return unicodedata.normalize("NFD", os.path.realpath(path)).casefold()
