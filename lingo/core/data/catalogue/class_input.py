"""ClassInput: the input of a classifier, which names the classes and repeats the rare ones."""

from __future__ import annotations

import collections
import functools
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from lingo.core.data.catalogue.examples import Example, Normalized
from lingo.core.data.catalogue.indexed_input import CatalogueInput
from lingo.core.data.readers.marks import DEV
from lingo.core.params import Probability
from lingo.errors import DataError, Suggest

_MAX_GROWTH = 5
"""Repeating rare classes makes a pass of training at most this many times as long."""
_NO_LABEL = {
    *("nan", "NaN", "NA", "<NA>", "N/A", "n/a", "#N/A", "null", "NULL", "\\N"),
    *("unsup", "unlabeled", "unlabelled"),
}
"""What pandas, R, Excel, SQL and published data sets write where there is no label."""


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
    """For `predict`: the suffixes of files that hold one example each. If empty, it reads texts."""
    TEXT_COLUMN: ClassVar[str] = "text"
    """For `predict`: the column of a table that holds those texts."""

    @classmethod
    def ClassesOf(cls, label: str, p: Any) -> list[str]:
        """The classes that an example's label names, for an input with the params `p`."""
        return [label]

    @classmethod
    def ProposeClasses(cls, p: Any) -> Iterator[tuple[str, Any]]:
        """For `ProposeParams`: yields the class names, and macro F1 as the metric if needed.

        Macro F1 chooses the best checkpoint if a class is rare and the user has named no metric.
        """
        catalogue = cls.Catalogue(p.input)
        labels = (example.label for example in catalogue.Set(p.input.split))
        counts = collections.Counter(x for label in labels for x in cls.ClassesOf(label, p.input))
        classes = sorted(counts, key=_NaturalOrder)
        if len(classes) < 2:
            catalogue.inventory.problems.Raise()
            found = f"one class, {classes[0]!r}" if classes else "no labels"
            raise DataError(
                f"{catalogue.Source(p.input.split)} has {found}, and a "
                f"classifier needs two. --data_dir must hold {cls.Layout(p.input)}."
            )
        if not (p.input.class_names or catalogue.inventory.is_format_1):
            if faults := list(_SpellingFaults(classes, catalogue.Source(p.input.split))):
                problems = catalogue.inventory.problems.Copy()
                for fault in faults:
                    problems.Add(fault)
                problems.Raise()
            _RefuseUnlabelled(classes, catalogue.Source(p.input.split))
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
        for name in self.ClassesOf(example.label, self.params):
            if name not in self.class_numbers:
                subject = f"{example.path}: its" if example.files else "its"
                raise DataError(
                    f"{subject} class {name!r} is not among input.class_names, the classes that "
                    f"there are {self.NOUN} to train on.{Suggest(name, self.class_numbers)}"
                )

    def TrainingPass(self) -> np.ndarray:
        """The indices of the examples, each as often as its rarest class needs."""
        classes = [self.ClassesOf(x.label, self.params) or [""] for x in self.examples]
        counts = collections.Counter(name for names in classes for name in names)
        repeats = _Repeats(counts, self.params.rare_class_share)
        times = np.array([max(repeats[name] for name in names) for names in classes])
        while times.sum() > _MAX_GROWTH * len(times):  # Many rare classes would drown the rest.
            times = np.minimum(times, times.max() // 2)
        return np.repeat(np.arange(len(classes)), times)


def _SpellingFaults(classes: list[str], source: str) -> Iterator[str]:
    """Describes each two names that may be one class, as `4` and `4.0`. `a` and `A` are two."""
    spellings: dict[str, str] = {}
    for label in classes:
        folded = unicodedata.normalize("NFKC", Normalized(label)).casefold()
        first = spellings.setdefault(folded.removesuffix(".0").removesuffix("."), label)
        if first != label and len(label) > 1:
            yield (
                f"{source} has the classes {first!r} and {label!r}, which differ only in how they "
                "are written. If they are one class, spell it one way. If they are two, list all "
                "the classes in input.class_names."
            )


def _RefuseUnlabelled(classes: list[str], source: str) -> None:
    """Refuses a class that may only mark the examples which have no label."""
    markers = set(_NO_LABEL)
    if "2" in classes and "-2" not in classes:  # Hugging Face's marker. Sentiment may be -1, 0, 1.
        markers.add("-1")
    if all(len(name) > 1 for name in classes if name != "-"):  # Beside `+`, it is a class.
        markers.add("-")
    if found := sorted(markers.intersection(classes)):
        raise DataError(
            f"{source} has the class {found[0]!r}, which usually marks examples that have no "
            "label. If it does, remove them. If it is a class, rename it, or list all the classes "
            "in input.class_names."
        )


def _Repeats(counts: Mapping[str, int], share: float) -> dict[str, int]:
    """How often a pass of training reads each example of each class."""
    wanted = share * max(counts.values())
    return {label: max(int(wanted / count), 1) for label, count in counts.items()}


def _NaturalOrder(label: str) -> tuple[list[str], str]:
    """Puts 9 before 10, so that classes which are numbers keep them as their indices."""
    parts = re.split(r"(\d+)", label)
    return [part.rjust(20, "0") if part.isdigit() else part for part in parts], label
