"""What a task implements for `--mode=predict`: from files to feeds, and from fetches to results."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from lingo.core.model.serving_functions import Subgraphs as Subgraphs
from lingo.errors import UserError

__all__ = ["OutputFile", "PredictHandler", "RunSubgraph"]


class RunSubgraph(Protocol):
    """`run(name, **feeds)` gives all the fetches of one of the task's serving functions."""

    def __call__(self, subgraph: str, /, **feeds: Any) -> Mapping[str, Any]: ...


class OutputFile(NamedTuple):
    """A result that is a file. It is named after its input, and the line gives its path."""

    suffix: str
    """Takes the place of the input's, as `.txt` or `_probs.nii.gz`."""
    write: Callable[[Path], object]


class PredictHandler(abc.ABC):
    """The Python around a task's serving functions, from its `CreatePredictHandler()`."""

    suffixes: Sequence[str] = ()
    """The suffixes of the files to take from a folder, in lower case: `.wav`, `.nii.gz`."""
    batch_size: int = 32
    """The most examples that `Predict` gets at once."""
    batch_length: int | None = None
    """The most that a batch's size times its longest `Length` may be, unless it has one example."""
    output_files: Literal["never", "optional", "required"] = "never"
    """Whether results hold `OutputFile`s, and if so whether they are of use without them."""
    encoding: str | None = None
    """The encoding of text inputs, for `Read` to pass on. `--encoding` sets it."""

    def Inference(self) -> Subgraphs | None:
        """For a task with its own `Inference()`: just the subgraphs that `Predict` runs."""
        return None

    def Accepts(self, path: Path) -> bool:
        """Whether a file in a folder is an input. One that the user names is always read."""
        return path.name.lower().endswith(tuple(self.suffixes))

    @abc.abstractmethod
    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        """Yields `(name, example)` for the file, or for each of its lines.

        It raises a DataError that names the file if the file is bad.
        """

    def IsPartOfAnother(self, path: Path) -> bool:
        """Whether a file in a folder is read along with another, and so is no input of its own."""
        return False

    def OtherFiles(self, path: Path) -> Iterable[Path]:
        """Returns other files that this input refers to, which no output may overwrite."""
        return ()

    def OutputName(self, example: Any) -> str | None:
        """What an example's `OutputFile`s are named after, if not after the file that it is in."""
        return None

    def ReadPrompt(self, text: str) -> Any:
        """The example for a `--prompt`."""
        raise UserError("--prompt: this model does not read text. Give it files, with --inputs.")

    def ReadArray(self, array: np.ndarray, name: str) -> Any:
        """The example for one of `Run.Predict`'s `arrays`, which errors call `name`."""
        raise UserError(f"{name}: this model does not read arrays. Give it inputs or prompts.")

    def Length(self, example: Any) -> int:
        """Returns an example's length, so that examples of similar length can share a batch."""
        return 0

    @abc.abstractmethod
    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        """Returns each example's output fields. The main `OutputFile` has the key `output`.

        It may call `run` as often as it needs. If `run` fails or a UserError is raised, each
        example of the batch is tried again alone.
        """
