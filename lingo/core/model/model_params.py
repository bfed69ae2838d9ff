"""The classes that describe an experiment: a model's params, and those of its data sets."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from lingo.core.data.catalogue import CatalogueInput
from lingo.core.model.models import MultiTaskModel, SingleTaskModel
from lingo.core.params import origins, settings, text
from lingo.core.params.errors import ParamNameError, ParamsError
from lingo.errors import DatasetError, GetAllDatasetParamsNotImplementedError, UserError

__all__ = [
    "DatasetError",
    "GetAllDatasetParamsNotImplementedError",
    "MultiTaskModelParams",
    "SingleTaskModelParams",
]

_log = logging.getLogger(__name__)


class BaseModelParams:
    """Each public method without arguments, other than `Model` and `Task`, is a data set.

    `Train` is trained on. The others, such as `Dev` and `Test`, are evaluated and decoded.
    """

    def Model(self) -> Any:
        """The model's params, without its input."""
        raise NotImplementedError(f"{type(self).__name__} does not implement Model().")

    def GetAllDatasetParams(self) -> dict[str, Any]:
        """Every data set's params by name, for a class that does not have a method for each."""
        raise GetAllDatasetParamsNotImplementedError(type(self).__name__)

    def GetDatasetParams(self, dataset: str) -> Any:
        """The input params of one data set. Raises DatasetError if there is no such set."""
        try:
            found = self.GetAllDatasetParams().get(dataset)
        except GetAllDatasetParamsNotImplementedError:
            is_reserved = dataset.startswith("_") or hasattr(SingleTaskModelParams, dataset)
            method = None if is_reserved else getattr(self, dataset, None)
            try:
                found = method() if callable(method) else None
                if callable(method) and found is None:
                    message = "%s.%s() returns None, so it is no data set. End it with `return p`."
                    _log.warning(message, type(self).__name__, dataset)
            except NotImplementedError:
                found = None
        if found is None:
            raise DatasetError(f"{type(self).__name__} has no data set {dataset}.")
        return found

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        """Yields `(key, value)` for what follows from the data: classes, sizes, a step budget.

        Each is set in `p` before the next is asked for, unless the user has overridden it, so read
        `p` for what is in force. Those under `input` reach every data set. A run records them, and
        so needs no data to be built again.

        Args:
            p: The model's params, with the training input and the user's overrides.
        """
        return iter(())

    def Download(self, p: Any) -> None:
        """Fetches, on `--download`, what the model needs besides data, such as its weights."""

    def HasDataset(self, input_params: Any) -> bool:
        """Whether the user's data has the held-out set that `input_params` would read."""
        p = input_params
        if isinstance(p, CatalogueInput.Params) and p.data_dir:
            return p.split in p.cls.Catalogue(p).splits
        return True

    def _Build(self, dataset: str, defaults: Any, params: Any, **kwargs: Any) -> Any:
        """Instantiates `params`, which are `GetParams`'s `defaults` after the caller's edits.

        What the trainer would derive from the data is filled in. A held-out set's model evaluates,
        except in a graph, where Lingvo's programs train on any set.
        """
        params = params.Copy()
        params._build = None
        if params.input is not None and "data_dir" in params.input and params.input.data_dir:
            self._Derive(dataset, defaults, params)
        model = params.Instantiate(**kwargs)
        if dataset != "Train" and tf.executing_eagerly():
            for layer in model.Layers():
                layer._evaluates_by_default = True
        return model

    def _Derive(self, dataset: str, defaults: Any, params: Any) -> None:
        """Applies `ProposeParams` to each param that the caller has not set."""
        given, training = params.Copy(), params.Copy()
        if dataset != "Train":
            training.input = self.GetDatasetParams("Train").Copy()
            for name, value in given.Copy().input.IterParams():
                is_shared = name in training.input and name not in given.input.cls.CHOOSING_PARAMS
                if is_shared and (name not in defaults.input or value != defaults.input.Get(name)):
                    training.input.Set(**{name: value})
        for key, value in self.ProposeParams(training):
            if not _CallerHasSet(key, given, defaults):
                setting = settings.Typed(key, value, "the data")
                text.Override(training, setting)
                with contextlib.suppress(ParamNameError):  # Only the training input has it.
                    text.Override(params, setting)


class SingleTaskModelParams(BaseModelParams):
    """An experiment with one task. Implement `Task`, `Train` and any held-out sets."""

    def Task(self) -> Any:
        """The task's params."""
        raise NotImplementedError(f"{type(self).__name__} does not implement Task().")

    def Model(self) -> SingleTaskModel.Params:
        if (task := self.Task()) is None:
            raise UserError(f"{type(self).__name__}.Task() returns None. End it with `return p`.")
        p = SingleTaskModel.Params(task)
        p._origins["task"] = f"{type(self).__name__}.Task()"
        return p


class MultiTaskModelParams(BaseModelParams):
    """An experiment with several tasks. A data set is a Params with a field for each task."""

    def Model(self) -> MultiTaskModel.Params:
        raise NotImplementedError(f"{type(self).__name__} does not implement Model().")


def _CallerHasSet(key: str, given: Any, defaults: Any) -> bool:
    """Whether the caller has set `key`, or has replaced its sub-params by a value that lacks it."""
    while key.count(".") > 1 and not _Has(given, key):
        key = key.rpartition(".")[0]
    return origins.Assignment(given, key) not in (None, origins.Assignment(defaults, key))


def _Has(params: Any, key: str) -> bool:
    try:
        params.Get(key)
    except ParamsError:
        return False
    return True
