"""A model's safetensors files, whole or in shards, read and written a part at a time."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lingo.core import extras
from lingo.core.pretrained import config
from lingo.errors import DataError

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 1 << 30
"""A shard is written when it has reached this size. Only one is in memory at a time."""

_SHARD = re.compile(r"\w[\w.-]*\.safetensors", re.ASCII)
_FLOATS = ("BF16", "F16", "F32", "F64")


class TensorFiles(Mapping[str, np.ndarray]):
    """The tensors in a model's folder. Each is read when it is asked for, and is not kept."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._headers: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in (folder / name for name in FileNames(folder)):
            with _OpenFile(path) as file:
                for name in file.keys():  # noqa: SIM118 (It is not a dict.)
                    if name in self._headers:
                        raise DataError(f"{name} is both in {self._headers[name][0]} and {path}.")
                    header = file.get_slice(name)
                    self._headers[name] = path, tuple(header.get_shape()), header.get_dtype()

    def Shape(self, name: str) -> tuple[int, ...]:
        return self._headers[name][1]

    def RequireFloats(self, name: str) -> None:
        path, _, dtype = self._headers[name]
        if dtype not in _FLOATS:
            raise DataError(
                f"{path}: {name} is of the type {dtype}, so the model is quantised. Use the model "
                "that it was made from, in float32, float16 or bfloat16."
            )

    def __getitem__(self, name: str) -> np.ndarray:
        # An open file is mapped into memory, and keeps there all that was read from it.
        with _OpenFile(self._headers[name][0]) as file:
            return np.asarray(file.get_tensor(name))

    def __contains__(self, name: object) -> bool:
        return name in self._headers

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def __len__(self) -> int:
        return len(self._headers)


def FileNames(folder: Path) -> list[str]:
    """The files that should hold the weights. Others, such as model_old.safetensors, do not."""
    if (folder / WHOLE).is_file():
        return [WHOLE]
    if not (folder / INDEX).is_file():
        return sorted(path.name for path in folder.glob("model-*.safetensors")) or [WHOLE]
    index = config.Config(config.ReadJson(folder / INDEX), folder / INDEX)
    names = list(index.Section("weight_map").values.values())
    if not names or not all(isinstance(name, str) and _SHARD.fullmatch(name) for name in names):
        index.Refuse("weight_map", "must name a safetensors file of this folder for each weight")
    return sorted(set(names))


def Absent(where: Path | str, file: str) -> DataError:
    """The error for a model that lacks a file of weights."""
    if file != WHOLE:
        return DataError(f"{where} has no {file}, which its {INDEX} lists.")
    return DataError(
        f"{where} has no {WHOLE}. lingo reads no pytorch_model.bin, since opening one can run code."
    )


def Write(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes `model.safetensors`, or if the tensors are many, shards and their index."""
    shards: list[list[str]] = []
    total = 0
    for shard in _Shards(tensors):
        WriteFile(folder / f"shard-{len(shards)}", shard)
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(shards) == 1:
        (folder / "shard-0").rename(folder / WHOLE)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"shard-{number}").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def WriteFile(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes one safetensors file, as PyTorch's libraries expect it."""
    packed = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    path.touch()
    # The library would make the file readable only by its owner.
    usual_mode = path.stat().st_mode
    try:
        _Import(".numpy").save_file(packed, path, metadata={"format": "pt"})
    except _Import().SafetensorError as error:
        raise OSError(0, str(error), str(path)) from None
    path.chmod(usual_mode)


def _Shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    """Groups the tensors in order, and ends each group once it reaches `SHARD_BYTES`."""
    shard, size = {}, 0
    for name, tensor in tensors:
        shard[name] = np.asarray(tensor, order="C")
        size += tensor.nbytes
        if size >= SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard


@contextlib.contextmanager
def _OpenFile(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise Absent(path.parent, path.name)
    library = _Import()
    try:
        with library.safe_open(path, "np") as file:
            yield file
    except (library.SafetensorError, OSError) as error:
        raise DataError(f"Cannot read {path}: {error}. Fetch the file again.") from None


def _Import(submodule: str = "") -> Any:
    return extras.Import(f"safetensors{submodule}", "A pretrained model")
