"""LabelInput: a `ClassInput` whose examples may also have several classes, or a number."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import tensorflow as tf

from lingo.core import json_text
from lingo.core.data.catalogue import class_input, run_sets
from lingo.core.data.catalogue.class_folders import ClassName
from lingo.core.data.catalogue.examples import Example, Inventory
from lingo.core.data.catalogue.splitting import HoldOut
from lingo.core.data.readers import Column, Row
from lingo.core.data.readers.marks import TRAIN
from lingo.core.params import Positive, UnusedParams
from lingo.errors import DataError

LabelKind = Literal["class", "classes", "number"]

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_NUMBER_WITH_COMMA = re.compile(r"[-+]?((\d+|\d{1,3}([.\s']\d{3})+),\d+|\d{1,3}(,\d{3})+(\.\d+)?)")
_ITEM = r"""\s*+(?:'([^'\\]*)'|"([^"\\]*)"|(\d++))\s*+"""
_PYTHON_LIST = re.compile(rf"\[(?:{_ITEM},?)*\]")
_OTHER_NAMES = ("labels", "class", "category", "target", "intent", "sentiment", "tags")
_WITH_UNIT = re.compile(rf"[$€£¥]\s?{_NUMBER.pattern}|{_NUMBER.pattern}\s?[%$€£¥]", re.ASCII)
_SEPARATORS = "|;,"
_LARGEST_NUMBER = 1e15  # Adam squares a gradient that goes as its inverse, in float32.
_MIN_WHOLE_NUMBERS = 20
_MIN_SUMMANDS = 10
_MAX_CODES, _EXAMPLES_FOR_A_CODE = 50, 5


class LabelInput(class_input.ClassInput):
    """An input whose label is one class, several classes, or a number.

    In a subclass, `Spec` has `LabelSpec()` as its field `label`, which `Load` fills with
    `Target(example)`. `List` reads the `LabelColumns` of a table, and takes each row's label from
    `LabelOfRow`.
    """

    class Params(class_input.ClassInput.Params):
        label_column: str = "label"
        """The column that holds the label."""
        label_columns: list[str] = []
        """In its place, a column for each class, which holds 1 or 0."""
        label_kind: LabelKind = "class"
        """Whether a label is one class, any number of classes, or a number. It follows the data."""
        label_separator: str = ""
        """What stands between the classes of a label that is not written as a list."""
        label_mean: float = 0.0
        """The mean of labels that are numbers, near which a new model's answers start."""
        label_spread: Positive = 1.0
        """The standard deviation of labels that are numbers, in units of which the loss is."""

        def _UnusedParams(self) -> UnusedParams:
            yield from super()._UnusedParams()
            if self.label_columns:
                yield ["label_column"], "input.label_columns takes its place."
            if self.label_kind != "classes":
                yield ["label_separator"], "a label is not cut up. Set input.label_kind=classes."
            if self.label_kind == "number":
                yield ["rare_class_share"], "the labels are numbers. Set input.label_kind=class."
            else:
                cure = "the labels are classes. Set input.label_kind=number."
                yield ["label_mean", "label_spread"], cure

    LISTING_PARAMS: ClassVar[tuple[str, ...]] = ("label_column", "label_columns")

    @classmethod
    def LabelColumns(cls, p: Any) -> list[Column]:
        """The columns that hold the label. One that the user names has no synonyms."""
        if p.label_columns:
            return list(map(Column, p.label_columns))
        column = Column(
            p.label_column, may_be_blank=True, holds_json=True, param="input.label_column"
        )
        if p.label_column != "label":
            return [column]
        return [dataclasses.replace(column, synonyms=_OTHER_NAMES, fallbacks=("score", "rating"))]

    @classmethod
    def LabelOfRow(cls, row: Row, p: Any) -> str:
        """Returns a row's label, as an `Example` holds it. Flag columns give a JSON list."""
        if not p.label_columns:
            return row.cells[p.label_column]
        flags = {name: row.cells[name].casefold().removesuffix(".0") for name in p.label_columns}
        for name, flag in flags.items():
            if flag not in ("1", "0", "true", "false"):
                raise DataError(f"{row.where}: {name} is {row.cells[name][:40]!r}, and not 1 or 0.")
        return json_text.ToJson([name for name, flag in flags.items() if flag in ("1", "true")])

    @classmethod
    def ProposeClasses(cls, p: Any) -> Iterator[tuple[str, Any]]:
        """For `ProposeParams`: the kind of the labels, and then their classes or their scale."""
        # The kind decides how a dev set is held out, so it is found before there are any sets.
        inventory = Inventory(cls, run_sets.ListingParams(p.input), is_format_1=False)
        has_folders = all(map(_IsLabelledByFolder, inventory.Read(inventory.Marked(TRAIN))))
        if not has_folders or p.input.label_kind != "class":
            yield from cls._ProposeKind(p, inventory)
        if p.input.label_kind == "class":
            _RefuseRowPerLabel(inventory)
        if p.input.label_kind != "number":
            yield from super().ProposeClasses(p)
            return
        numbers = cls._Numbers(p.input)
        spread = float(np.std(numbers))
        if not spread:
            raise DataError(f"Every label in {p.input.data_dir} is the same number.")
        yield "input.class_names", ["value"]
        yield "input.label_mean", float(f"{np.mean(numbers):.6g}")
        yield "input.label_spread", float(f"{spread:.3g}")

    @classmethod
    def _ProposeKind(cls, p: Any, inventory: Inventory) -> Iterator[tuple[str, Any]]:
        """The kind of the labels and their separator. Labels that are unclear are refused."""
        for split in inventory.sources:
            _RefuseTotal(inventory, split)
        counts = collections.Counter(x.label for x in inventory.Read(inventory.Marked(TRAIN)))
        _RefuseUnclear(counts, p.input.data_dir)
        may_be_codes = p.input.label_kind != "number" and _MayBeCodes(counts)
        is_stated = p.input.label_kind == "classes" or bool(p.input.label_separator)
        separator = p.input.label_separator or _Separator(counts, is_stated)
        yield "input.label_kind", "classes" if separator else _Kind(counts)
        if p.input.label_kind == "classes":
            if not is_stated and (doubtful := _NumberWithComma(counts)):
                raise DataError(
                    f"In {p.input.data_dir}, the label {doubtful!r} could be a number or two "
                    "classes. Write numbers with a point and no commas, or set "
                    "input.label_kind=classes."
                )
            yield "input.label_separator", separator
        if p.input.label_kind == "number" and may_be_codes:
            raise DataError(
                f"In {p.input.data_dir}, labels such as {counts.most_common(1)[0][0]!r} recur, and "
                "could be numbers or the codes of classes. Set input.label_kind to number or class."
            )

    @classmethod
    def StartingOutput(cls, p: Any) -> float:
        """The best single value for all outputs of a new head, for the input with params `p`."""
        if p.label_kind == "class":
            return 0.0
        if p.label_kind == "number":
            return float(p.label_mean)
        examples = cls.ExamplesFor(p)
        present = sum(len(cls.ClassesOf(x.label, p)) for x in examples)
        return math.log((present + 1) / (len(examples) * len(p.class_names) - present + 1))

    @classmethod
    def _Numbers(cls, p: Any) -> list[float]:
        """Returns the labels of the set that are numbers. `Check` reports the others."""
        catalogue = cls.Catalogue(p)
        numbers = [float(x.label) for x in catalogue.Set(p.split) if _IsNumber(x.label)]
        if not numbers:
            raise DataError(f"input.label_kind is number, but no label in {p.data_dir} is one.")
        return numbers

    @classmethod
    def ClassesOf(cls, label: str, p: Any) -> list[str]:
        if p.label_kind != "classes":
            return [label] if label and p.label_kind == "class" else []
        names = _ParseList(label)
        if names and len(names) > 2 and set(names) <= {"0", "1"}:  # A flag for each class.
            return [str(index) for index, flag in enumerate(names) if flag == "1"]
        if names is None:
            names = label.split(p.label_separator) if p.label_separator else [label]
        return list(dict.fromkeys(ClassName(name.strip()) for name in names if name.strip()))

    @classmethod
    def HoldOutRule(cls, p: Any) -> HoldOut:
        if p.label_kind == "class":
            return HoldOut()
        return HoldOut(
            labels_are_classes=False,
            classes_of=lambda examples: (cls.ClassesOf(x.label, p) for x in examples),
        )

    def Check(self, example: Example) -> None:
        kind = self.params.label_kind
        if not example.label and kind != "classes":
            raise DataError("its label is empty.")
        if kind == "number" and not _IsNumber(example.label):
            raise DataError(
                f"its label {example.label[:40]!r} is not a number under 1e15, such as 3.5. For "
                "classes, set input.label_kind=class."
            )
        super().Check(example)

    def Describe(self) -> str:
        p, count = self.params, len(self.params.class_names)
        return {
            "class": f"in {count:,} classes",
            "classes": f"each with any of {count:,} classes",
            "number": "each with a number as its label",
        }[p.label_kind]

    def LabelSpec(self) -> tf.TensorSpec:
        """The spec of a label: a class's index, a multi-hot vector, or a number."""
        if self.params.label_kind == "class":
            return tf.TensorSpec([], tf.int32)
        is_number = self.params.label_kind == "number"
        return tf.TensorSpec([] if is_number else [len(self.params.class_names)], tf.float32)

    def Target(self, example: Example) -> Any:
        """The example's label as `LabelSpec` describes it."""
        p = self.params
        if p.label_kind == "number":
            return float(example.label)
        numbers = [self.class_numbers[name] for name in self.ClassesOf(example.label, p)]
        if p.label_kind == "class":
            return numbers[0]
        return np.isin(range(len(p.class_names)), numbers)


def _IsLabelledByFolder(example: Example) -> bool:
    """Whether a label is a folder's name. That is a class, even if it looks like a number."""
    in_folder = any(example.label in Path(file).parent.parts for file in example.files)
    return in_folder and not example.where


def _IsNumber(label: str) -> bool:
    return bool(_NUMBER.fullmatch(label)) and abs(float(label)) < _LARGEST_NUMBER


def _ParseList(label: str) -> list[str] | None:
    """The items of a list as JSON, pandas or NumPy writes it, or None if the label is not one.

    >>> [_ParseList(label) for label in ('["a", 2]', "['a', 'b c']", "[3 7]", "[]", "[draft]")]
    [['a', '2'], ['a', 'b c'], ['3', '7'], [], None]
    """
    if not label.startswith("["):
        return None
    try:
        items = json.loads(label, parse_int=str, parse_float=lambda x: x.removesuffix(".0"))
    except (ValueError, RecursionError):
        if not _PYTHON_LIST.fullmatch(label):
            return None
        items = ["".join(groups) for groups in re.findall(_ITEM, label)]
    return items if all(isinstance(item, str) for item in items) else None


def _NumberWithComma(labels: Collection[str]) -> str:
    """Returns a label such as `3,5` or `1.234,5`, if most labels are numbers, or else ""."""
    with_comma = list(filter(_NUMBER_WITH_COMMA.fullmatch, labels))
    if any(re.fullmatch(r"\d+(,\d+){2,}", label) for label in set(labels) - set(with_comma)):
        return ""  # No number is written as 1,2,3.
    are_most = 2 * (len(with_comma) + sum(map(_IsNumber, labels))) > len(labels)
    return with_comma[0] if with_comma and are_most else ""


def _RefuseUnclear(labels: Collection[str], source: str) -> None:
    """Refuses labels that would be read as classes, although they hardly are."""
    with_units = [label for label in labels if _WITH_UNIT.fullmatch(label)]
    if len(with_units) >= _MIN_WHOLE_NUMBERS:
        raise DataError(
            f"In {source}, labels such as {with_units[0]!r} are numbers with a unit. Leave out the "
            "unit, and they are learnt as numbers."
        )
    lists = {label: _ParseList(label) or [] for label in labels}
    if lists and all(len(x) == 2 and set(x) <= {"0", "1"} for x in lists.values()):
        raise DataError(
            f"In {source}, labels such as {next(iter(lists))!r} could list classes, or have a flag "
            "for each of two. Write the names of the classes."
        )
    for label, items in lists.items():
        are_shares = all(_IsNumber(x) and 0 <= float(x) <= 1 for x in items)
        if len(items) > 1 and are_shares and not _AreWhole(items):
            raise DataError(
                f"In {source}, the label {label[:40]!r} is a list of fractions. A label is a "
                "class, a list of classes, or one number."
            )


def _RefuseTotal(inventory: Inventory, split: str) -> None:
    """Refuses a set that ends with the sum of its labels, as a spreadsheet often does."""
    indices = inventory.Marked(split)
    if len(indices) <= _MIN_SUMMANDS:
        return
    last = next(inventory.Read(indices[-1:]))
    if not _IsNumber(last.label):
        return
    others = [float(x.label) for x in inventory.Read(indices[:-1]) if _IsNumber(x.label)]
    total = float(last.label)
    is_sum = math.isclose(math.fsum(others), total, rel_tol=1e-3) and total not in others
    if is_sum and np.count_nonzero(others) >= _MIN_SUMMANDS:
        raise DataError(
            last.Fault(f"its label {last.label} is the total of the others. Remove that row.")
        )


def _RefuseRowPerLabel(inventory: Inventory) -> None:
    """Refuses a table that gives an example's several classes in as many rows."""
    train = inventory.Marked(TRAIN)
    contents, labels = (inventory.columns[name][train] for name in ("contents", "labels"))
    _, firsts = np.unique(contents ^ labels, return_index=True)
    _, indices, num_labels = np.unique(contents[firsts], return_index=True, return_counts=True)
    if 4 * np.sum(num_labels > 1) > len(num_labels) >= _MIN_WHOLE_NUMBERS:
        example = next(inventory.Read(train[firsts[indices[num_labels > 1]]]))
        raise DataError(
            f"In {inventory.location}, over a quarter of the examples occur with several labels, "
            f"as {example.where or example.name} does. Give each one row, with a list such as "
            '["a", "b"] if all its labels hold, or else with the one that is right.'
        )


def _Separator(labels: Collection[str], has_several: bool) -> str:
    """Returns the character that separates the classes within a label, or "" if none does.

    Unless labels are known to hold several classes (`has_several`), the parts of some label must
    also occur alone, or in more than one order. A space counts only if at least three labels have
    one, and each of their words occurs alone.
    """
    labels = {label for label in labels if _ParseList(label) is None}
    for mark in _SEPARATORS:
        joined = {tuple(x.strip() for x in label.split(mark)) for label in labels if mark in label}
        has_other_orders = len({frozenset(parts) for parts in joined}) < len(joined)
        stand_alone = any(all(x and x in labels for x in parts) for parts in joined)
        if joined and (has_several or stand_alone or (has_other_orders and mark != ",")):
            return mark
    spaced = [label.split() for label in labels if " " in label]
    return " " if len(spaced) >= 3 and all(labels.issuperset(words) for words in spaced) else ""


def _AreWhole(labels: Collection[str]) -> bool:
    return all(float(label).is_integer() for label in labels if _IsNumber(label))


def _HasNonNumber(labels: Collection[str]) -> bool:
    return any(label and not _IsNumber(label) for label in labels)


def _MayBeCodes(counts: collections.Counter[str]) -> bool:
    """Whether numeric labels recur so often that they may be the codes of classes."""
    if _HasNonNumber(counts):
        return False  # `Check` then names that label, with its line and the same cure.
    if _AreWhole(counts):  # Most examples share their code with another, even if many are rare.
        return 2 * sum(count for count in counts.values() if count > 1) >= counts.total()
    return counts.total() >= _EXAMPLES_FOR_A_CODE * len(counts) and len(counts) <= _MAX_CODES


def _Kind(counts: collections.Counter[str]) -> LabelKind:
    """Guesses the kind of the labels. A few whole numbers are classes; others are quantities."""
    if _NumberWithComma(counts) or any(_ParseList(label) is not None for label in counts):
        return "classes"
    numbers = {label: count for label, count in counts.items() if _IsNumber(label)}
    if 2 * sum(numbers.values()) <= counts.total() or 2 * len(numbers) <= len(counts):
        return "class"
    if _HasNonNumber(counts):  # Among numbers, `NaN` or `n/a` is more likely a gap than a class.
        return "number"
    return "class" if _AreWhole(numbers) and len(numbers) < _MIN_WHOLE_NUMBERS else "number"
