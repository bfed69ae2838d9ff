"""Opens a published model, and gives a task its params, its tokenizer and its weights."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tensorflow as tf

from lingo.core.base import precision
from lingo.core.base.layer import BaseLayer
from lingo.core.data.catalogue.label_input import LabelKind
from lingo.core.devices import memory
from lingo.core.model import objectives, optimizer
from lingo.core.model.train_params import TrainParams
from lingo.core.params import Params, assets, trees
from lingo.core.pretrained import (
    architecture,
    config,
    hub,
    sentence_transformers,
    tensor_files,
    tokenizer,
    word_pieces,
)
from lingo.core.pretrained.architecture import Kind
from lingo.core.pretrained.weights import PublishedWeights
from lingo.errors import DataError, UserError

_log = logging.getLogger(__name__)
_P = TypeVar("_P", bound=Params)
_SMALL_FILES = [
    tensor_files.INDEX,
    tokenizer.TOKENIZER,
    tokenizer.TOKENIZER_CONFIG,
    tokenizer.CHAT_TEMPLATE,
    tokenizer.SPECIAL_TOKENS,
    tokenizer.GENERATION_CONFIG,
    *("preprocessor_config.json", "vocab.json", "merges.txt", word_pieces.VOCAB),
    *sentence_transformers.FILES,
]


class PretrainedModel:
    """A model's folder, whose config has been read and names an architecture of the right kind.

    Args:
        source: The folder, or the model's name on the hub, as the user gave it.
        folder: Where its files are.
        kind: The kind of architecture that the task needs, or one `model_type`.
    """

    def __init__(self, source: str, folder: Path, kind: Kind | str) -> None:
        self.source, self.folder = source, folder
        path = folder / hub.CONFIG
        if not path.is_file():
            raise DataError(
                f"{source} has no {hub.CONFIG}, so it is not a whole model as transformers saves "
                "one. lingo reads no GGUF file, nor an adapter without its model."
            )
        shown = f"{source}/{hub.CONFIG}" if hub.IsName(source) else path
        self.architecture, self.config = architecture.Identify(config.ReadJson(path), shown, kind)

    @property
    def num_weights(self) -> int:
        return self.architecture.CountWeights(self.config)

    @property
    def class_names(self) -> list[str]:
        """The classes of the published head, in order. A model without one has none."""
        if self.config.Get("architectures", [])[:1] != [self.architecture.CLASSES[0]]:
            return []
        if not (names := self.config.Section("id2label").values):
            return [f"LABEL_{number}" for number in range(self.config.Size("num_labels", 2))]
        if names.keys() != {str(number) for number in range(len(names))}:
            self.config.Refuse("id2label", "must name each class from 0 on")
        return [str(names[str(number)]) for number in range(len(names))]

    @property
    def label_kind(self) -> LabelKind:
        """The kind of label that the published head predicts: `class`, `classes` or `number`."""
        if self.config.Get("problem_type") == objectives.SeveralClasses.PROBLEM_TYPE:
            return "classes"
        return "number" if len(self.class_names) == 1 else "class"

    def HeadRows(self, classes: Sequence[str]) -> list[int]:
        """Returns each class's row in the published head, ignoring case. Empty if one has none."""
        published = self.class_names
        if list(classes) == published:
            return list(range(len(published)))
        folded = [name.casefold() for name in published]
        if any(folded.count(name.casefold()) != 1 for name in classes):
            return []
        return [folded.index(name.casefold()) for name in classes]

    def Configure(self, p: _P) -> _P:
        """Makes a network's params those of this model, and returns them."""
        self.architecture.Configure(self.config, p)
        return p

    def ProposeNetwork(self, key: str, p: Params) -> Iterator[tuple[str, Any]]:
        """Yields the changes that make the network's params `p`, at `key`, those of this model."""
        return iter(list(trees.Changes(p, self.Configure(p.Copy()), key)))

    def Tokenizer(self) -> tokenizer.HubTokenizer.Params:
        return tokenizer.ParamsOf(self.folder)

    def ProposeTokenizer(self, key: str) -> Iterator[tuple[str, Any]]:
        """Yields the changes that give the `HubTokenizer` at `key` this model's files and ids."""
        return trees.Changes(tokenizer.HubTokenizer.Params(), self.Tokenizer(), key)

    def ProposeDecoding(self, key: str) -> Iterator[tuple[str, Any]]:
        """Yields the model's `repetition_penalty`, if it has one, for the `Decoder` at `key`."""
        path = self.folder / tokenizer.GENERATION_CONFIG
        fields = config.Config(config.ReadOptionalJson(path), path)
        if (penalty := fields.Number("repetition_penalty", 1.0)) != 1:
            yield f"{key}.repetition_penalty", penalty

    def ConfigAsset(self) -> str:
        """The config as the value of an `assets.File` param, so that a run keeps it to export."""
        return assets.Put(hub.CONFIG, json.dumps(self.config.values, indent=2).encode())

    def Weights(self, network: BaseLayer, classes: Sequence[str] = ()) -> PublishedWeights:
        """Returns the published value of each variable of `network`, for `PretrainedWeights`.

        A classifier's head is among them only if the published one has all of its `classes`.
        """
        files = tensor_files.TensorFiles(self.folder)
        head = (self.HeadRows(classes), len(self.class_names)) if classes else ((), 0)
        weights = PublishedWeights(self.architecture, files, network, *head)
        _log.info("Reading the weights of %s.", self.source)
        return weights


def Open(source: str, kind: Kind | str = architecture.DECODER) -> PretrainedModel:
    """The model in a folder, or in the hub's cache under this name. It never uses the network."""
    model = PretrainedModel(source, hub.Find(source), kind)
    if hub.IsName(source):
        files = tensor_files.FileNames(model.folder)
        if not all((model.folder / name).is_file() for name in files):
            raise hub.NotFetched(source)
    return model


def RequireMemory(source: str, num_weights: int, train: TrainParams | None) -> None:
    """Raises UserError if the model does not fit in memory for serving, or for `train` if given."""
    if not precision.IsCpu():
        return
    dtype, trains, moments = tf.float32, False, 0
    if train and train.lora.rank:
        dtype = tf.as_dtype(train.lora.frozen_dtype or dtype)
    elif train:
        trains = True
        moments = 2 if isinstance(train.optimizer, optimizer.Adam.Params) else 0
    try:
        memory.Require(num_weights, dtype, trains=trains, moments=moments)
    except UserError as error:
        raise UserError(f"{source} does not fit in memory: {error}") from None


def Download(
    source: str, kind: Kind | str, network: Params, train: TrainParams | None = None
) -> None:
    """Fetches a model into the hub's cache, unless `source` is a folder.

    The config comes first, so a model that lingo would refuse costs no further download.

    Args:
        source: The model's name, or a folder.
        kind: The kind of architecture that the task needs, or one `model_type`.
        network: The params of the task's network, to try the config on. They are not changed.
        train: How it will be trained, if it will, to tell whether it fits in memory.
    """
    if not hub.IsName(source):
        return
    _log.info("Fetching %s from the Hugging Face hub, unless it is in the cache.", source)
    model = PretrainedModel(source, hub.FetchSmallFiles(source, [hub.CONFIG]), kind)
    RequireMemory(source, model.num_weights, train)
    model.Configure(network.Copy())
    folder = hub.FetchSmallFiles(source, [hub.CONFIG, *_SMALL_FILES])
    if model.architecture.KIND is architecture.TEXT_ENCODER:
        for name in sentence_transformers.UncheckedFiles(source):
            hub.FetchFile(source, folder, name)  # This records any file that the model lacks.
    for name in tensor_files.FileNames(folder):
        if not hub.FetchFile(source, folder, name):
            raise tensor_files.Absent(source, name)
