"""Rearranges a checkpoint's embeddings and output layers for a model's own classes and tokens."""

from __future__ import annotations

import collections
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from lingo.core.model import lora
from lingo.core.model.models import BaseModel
from lingo.core.model.named_axes import UNUSED, NamedAxis
from lingo.core.runtime import checkpoint_names, engines
from lingo.core.runtime.checkpointer import CheckpointMismatchError

_log = logging.getLogger(__name__)
_RULES = "train.init_from_checkpoint_rules"


class NameMatcher:
    """Gives the values that a model's variables take from one checkpoint in a warm start.

    A row whose class or token the checkpoint has is taken from wherever it lies there. Any other
    row keeps the value that it has.
    """

    def __init__(self, model: BaseModel, prefix: Path, tensors: Mapping[str, np.ndarray]) -> None:
        self._model = model
        self._prefix = prefix
        self._tensors = tensors
        self._ours = checkpoint_names.AxesOf(model)
        theirs = checkpoint_names.ReadAxes(model, prefix, tensors) if self._ours else None
        self._knows_names = theirs is not None
        self._theirs = theirs or {}
        self._matched: list[tuple[NamedAxis, NamedAxis]] = []

    @property
    def matches_tokens(self) -> bool:
        """Whether the model may have another vocabulary than the checkpoint."""
        sides = [*(task.NamedAxes() for task in self._model.tasks), list(self._theirs.values())]
        return all(any(axis.kind == "tokens" for axis in axes) for axes in sides)

    def Value(
        self, name: str, variable: tf.Variable, source: str, *, trust_order: bool = False
    ) -> np.ndarray:
        """The tensor `source`, arranged for a variable. The caller checks that its shape fits.

        Args:
            name: The name of a weight, or of its moving average or a slot of its optimiser.
            variable: The variable of that name.
            source: The tensor's name in the checkpoint.
            trust_order: Takes the rows as they lie if they cannot be matched by name, where that
                is otherwise refused.
        """
        tensor = self._tensors[source]
        ours, theirs = _AxisOf(name, self._ours), _AxisOf(source, self._theirs)
        if not ours or (theirs and ours.names == theirs.names and ours.axis == theirs.axis):
            return tensor
        if theirs and ours.axis is not None and theirs.axis is not None:
            return self._Rearranged(variable, source, ours, theirs)
        if variable.shape == tensor.shape and not trust_order:
            self._CheckOrderIsCertain(ours, theirs)
        return tensor

    def CheckOnlyOrderDiffers(self, variables: Mapping[str, tf.Variable]) -> None:
        """Refuses to carry on a trainer whose state cannot be rearranged whole."""
        for ours in self._ours.values():
            theirs = self._theirs.get(ours.weight)
            if not theirs or ours.names == theirs.names:
                continue
            shape = variables[ours.weight].shape
            state = [variables[name] for name in variables if _BelongsTo(name, ours.weight)]
            if sorted(_TableNames(ours, self._ours)) != sorted(_TableNames(theirs, self._theirs)):
                fault = f"other {ours.kind}"
            elif any(variable.shape != shape for variable in state):
                fault = f"the {ours.kind} in another order, which its optimiser cannot follow"
            elif lora.HasAdapter(ours.weight, variables):
                fault = f"the {ours.kind} in another order, which its LoRA adapters cannot follow"
            else:
                continue
            raise CheckpointMismatchError(
                f"{self._prefix} was trained with {fault}: "
                f"{checkpoint_names.Difference(ours, theirs)}.{self._KeepVocabularyAdvice()}"
            )

    def Report(self) -> None:
        """Logs which classes and tokens were matched, if any were not in their places already."""
        for kind in sorted({ours.kind for ours, _ in self._matched}):
            pairs = [pair for pair in self._matched if pair[0].kind == kind]
            new = _Distinct(name for ours, _ in pairs for name in _TableNames(ours, self._ours))
            old = _Distinct(name for _, x in pairs for name in _TableNames(x, self._theirs))
            _log.info(
                "Matched %s of the %s %s by name. New, so newly initialised: %s. Only in the "
                "checkpoint: %s.%s",
                f"{len(new.keys() & old.keys()):,}",
                f"{len(new):,}",
                kind,
                _Some([name for name in new if name not in old]),
                _Some([name for name in old if name not in new]),
                self._KeepVocabularyAdvice() if kind == "tokens" else "",
            )

    def _Rearranged(
        self, variable: tf.Variable, source: str, ours: NamedAxis, theirs: NamedAxis
    ) -> np.ndarray:
        """Returns the variable's value, with each row that the checkpoint also names taken from it.

        `ours` is the model's named axis, and `theirs` the checkpoint's. If their other axes differ,
        the stored tensor `source` is returned as it is.
        """
        assert ours.axis is not None and theirs.axis is not None
        shards = [self._tensors[source.replace(theirs.weight, shard)] for shard in theirs.shards]
        old = np.moveaxis(np.concatenate(shards, theirs.axis), theirs.axis, 0)
        new = np.moveaxis(np.array(engines.Of(self._model).Read(variable)), ours.axis, 0)
        if old.shape[1:] != new.shape[1:]:
            return self._tensors[source]
        old_rows: dict[str, list[int]] = collections.defaultdict(list)
        for row, name in enumerate(_TableNames(theirs, self._theirs)):
            old_rows[name].append(row)
        for row, name in enumerate(ours.names):
            if old_rows[name]:
                new[row] = old[old_rows[name].pop(0)]
        self._matched.append((ours, theirs))
        return np.moveaxis(new, 0, ours.axis)

    def _CheckOrderIsCertain(self, ours: NamedAxis, theirs: NamedAxis | None) -> None:
        """Refuses a weight that fits but cannot be matched by name, if its rows may differ."""
        if ours.axis is None and self._knows_names:
            if not theirs or len(theirs.names) != len(ours.names):
                return  # Its shape has not changed with the number of names, so it has none.
            cause = (
                f"{self._prefix} was trained with other {ours.kind}, or in another order, and "
                f"lingo does not know how the layer of {ours.weight} lays them out."
            )
        else:
            cause = f"{self._prefix} does not say which {ours.kind} {ours.weight} was trained for."
            if not self._knows_names:
                cause += " Name it within its run's folder, where control/params.txt does."
        raise CheckpointMismatchError(
            f"{cause}\nOr use {_RULES}: exclude that weight to start it afresh, or, if you know "
            "that its rows are in this model's order, give it a rule that names its source in full."
        )

    def _KeepVocabularyAdvice(self) -> str:
        changed = checkpoint_names.ChangedAssets(self._model, self._prefix, self._tensors)
        return "".join(
            f"\nTo keep its vocabulary, add --model_params_override='{key}:{path}'"
            for key, path in changed.items()
            if checkpoint_names.IsVocabulary(key)
        )


def _BelongsTo(name: str, weight: str) -> bool:
    """Whether a variable is this weight, its moving average or a slot of its optimiser."""
    return f"/{weight}/" in f"/{name}/"


def _AxisOf(name: str, axes: Mapping[str, NamedAxis]) -> NamedAxis | None:
    return next((axis for weight, axis in axes.items() if _BelongsTo(name, weight)), None)


def _TableNames(axis: NamedAxis, axes: Mapping[str, NamedAxis]) -> list[str]:
    """The names of the rows of all the shards of a table, one shard after the other."""
    return [name for shard in axis.shards for name in axes[shard].names]


def _Distinct(names: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys(name for name in names if name != UNUSED)


def _Some(names: list[str]) -> str:
    more = f" and {len(names) - 6:,} more" if names[6:] else ""
    return ", ".join(names[:6]) + more or "none"
