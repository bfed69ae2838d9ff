"""The settings that follow from a run's data and files, and not from its flags."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lingo import model_registry
from lingo.commands import overrides
from lingo.core.params import assets, text, values
from lingo.core.params.settings import Setting


def Apply(
    name: str, params: Any, given: list[Setting], settled: Mapping[str, str]
) -> list[Setting]:
    """Sets what the model derives from its data, where the user has not chosen.

    Returns those settings and the `given` ones, in an order that makes these params again.
    Where `settled` has a value for a key, as text, that stands in for the model's.
    """
    before: list[Setting] = []
    after: list[Setting] = []
    declined: list[Setting] = []
    for key, value in model_registry.GetClass(name)().ProposeParams(params):
        setting = Setting(key, settled.get(key) or values.Format(value), "the data")
        over = [own for own in given + declined if overrides.Replaces(own, setting, params)]
        # To choose a class, such as a tokenizer, is not to choose its params.
        if any(own in declined or not overrides.Holds(own, setting, params) for own in over):
            declined.append(setting)
        else:
            text.Override(params, setting)  # At once, since the next proposal may read it.
            (after if over else before).append(setting)
    return before + given + after


def Download(name: str, params: Any) -> None:
    """Fetches the training data, and what else the model needs to propose its params."""
    for p in params.cls.InputsOf(params.input).values():
        if p.cls.DOWNLOAD_FOLDER:
            p.Instantiate().Download()
    model_registry.GetClass(name)().Download(params)


def AdoptFiles(params: Any, given: list[Setting]) -> list[Setting]:
    """Puts a reference in place of the path of each file that the run is to keep."""
    adopted = []
    for key, reference in assets.Adopt(params).items():
        params.Get(key)  # An override that named the path has now had its effect.
        adopted.append(Setting(key, values.Format(reference), "the file"))
        text.Override(params, adopted[-1])
    return overrides.InForce(given + adopted, params) if adopted else given
