"""ClassInput: the input of a classifier, which names the classes and repeats the rare ones."""

from __future__ import annotations

import collections
import functools
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from lingo.core.data.catalogue.examples import Example
from lingo.core.data.catalogue.indexed_input import CatalogueInput
from lingo.core.data.readers.marks import DEV
from lingo.core.params import Probability
from lingo.errors import DataError, Suggest

_log = logging.getLogger(__name__)


class ClassInput(CatalogueInput):
    """A `CatalogueInput` whose labels are classes."""

    class Params(CatalogueInput.Params):
        class_names: list[str] = []
        """The label of each of the softmax's outputs."""
        rare_class_share: Probability = 0.4
        """Each pass of training repeats a class as many whole times as fit in this share of the
        largest class. 0 reads every example once."""

        _IN_OLDER_RUNS = {"rare_class_share": 0.0}

    HAS_CLASSES = True
    SUFFIXES: ClassVar[tuple[str, ...]] = ()
    """For `predict`: those of the files that are one example each. With none, it reads texts."""
    TEXT_COLUMN: ClassVar[str] = "text"
    """For `predict`: the column of a table that holds those texts."""

    @classmethod
    def ProposeClasses(cls, p: Any) -> Iterator[tuple[str, Any]]:
        """For `ProposeParams`: the classes' names, and a fair figure for the best checkpoint."""
        catalogue = cls.Catalogue(p.input)
        counts = collections.Counter(example.label for example in catalogue.Set(p.input.split))
        classes = sorted(counts, key=_NaturalOrder)
        if len(classes) < 2:
            catalogue.inventory.problems.Raise()
            raise DataError(
                f"{catalogue.Source(p.input.split)} has one class, {classes[0]!r}, and a "
                f"classifier needs two. --data_dir must hold {cls.Layout(p.input)}."
            )
        spellings: dict[str, str] = {}
        for label in classes:
            if (first := spellings.setdefault(label.strip().casefold(), label)) != label:
                _log.warning("These count as different classes: %r and %r.", first, label)
                break
        yield "input.class_names", classes

        # Accuracy hardly notices a rare class, whereas macro F1 weighs all classes alike.
        has_rare_class = max(_Repeats(counts, p.input.rare_class_share).values()) > 1
        is_evaluated = DEV in catalogue.splits and p.train.eval_interval_steps != 0
        if has_rare_class and is_evaluated and p.train.early_stop:
            key = "task.train.early_stop.metric_history"
            if p.Get(key) == type(p.Get(key))():  # The user has chosen no other figure.
                yield f"{key}.jobname", "decoder_dev"
                yield f"{key}.metric", "macro_f1"
                yield "task.eval.decoder_samples_per_summary", 0

    @functools.cached_property
    def class_numbers(self) -> dict[str, int]:
        """Each class's index in `class_names`."""
        return {name: number for number, name in enumerate(self.params.class_names)}

    def Check(self, example: Example) -> None:
        if example.label not in self.class_numbers:
            subject = f"{example.path}: its" if example.files else "its"
            raise DataError(
                f"{subject} class {example.label!r} is not among input.class_names, the classes "
                f"that there are {self.NOUN} to train on."
                f"{Suggest(example.label, self.class_numbers)}"
            )

    def TrainingPass(self) -> np.ndarray:
        """The indices of the examples, with those of rare classes several times."""
        labels = [example.label for example in self.examples]
        repeats = _Repeats(collections.Counter(labels), self.params.rare_class_share)
        return np.repeat(np.arange(len(labels)), [repeats[label] for label in labels])


def _Repeats(counts: Mapping[str, int], share: float) -> dict[str, int]:
    """How often a pass of training reads each example of each class."""
    wanted = share * max(counts.values())
    return {label: max(int(wanted / count), 1) for label, count in counts.items()}


def _NaturalOrder(label: str) -> tuple[list[str], str]:
    """Puts 9 before 10, so that classes which are numbers keep them as their indices."""
    parts = re.split(r"(\d+)", label)
    return [part.rjust(20, "0") if part.isdigit() else part for part in parts], label
