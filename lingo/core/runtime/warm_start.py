"""Starts a new run from other runs' checkpoints, and says what came from where."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from lingo.core.model import averages, lazy_arrays, lora
from lingo.core.model.lazy_arrays import Arrays
from lingo.core.model.models import BaseModel
from lingo.core.params import ParamsError
from lingo.core.runtime import checkpoint_folder, checkpointer
from lingo.core.runtime.checkpointer import CheckpointMismatchError
from lingo.core.runtime.name_matching import NameMatcher
from lingo.errors import Suggest

_log = logging.getLogger(__name__)
PRETRAINED = Path("The pretrained model")
"""The name that errors give to pretrained weights, in place of a checkpoint's path."""
_RULES = "train.init_from_checkpoint_rules"


def WarmStart(model: BaseModel, source: Path | None = None) -> Arrays:
    """Loads what the model's params ask for, with `source` as the checkpoint if they name none.

    Returns:
        The checkpoint's tensors if its optimiser and step were loaded too, and otherwise none.
    """
    p = model.run_params
    location = p.init_from_checkpoint_override or source
    if p.reset_trainer and not (location or p.init_from_checkpoint_rules):
        raise ParamsError("--reset_trainer needs a network to keep. Name one with --init_from.")
    loaded: set[str] = set()
    carried: Arrays = {}
    if location:
        prefix, tensors = checkpoint_folder.ReadFrom(location, "best")
        if p.reset_trainer:
            loaded |= _LoadNetwork(model, prefix, lora.Merged(tensors))
        else:
            loaded |= _LoadAll(model, prefix, tensors)
            carried = tensors
    elif pretrained := Pretrained(model):
        variables = {w.name: w.variable for w in model.Weights() if w.name in pretrained}
        checkpointer.Assign(variables, PRETRAINED, pretrained)
        loaded |= set(variables)
    for location, (renames, exclusions) in p.init_from_checkpoint_rules.items():
        loaded |= _LoadByRules(model, location, renames, exclusions)
    if not loaded:
        return {}
    network = model.NetworkVariables()
    for name, shadow in network.items():
        if name.endswith(averages.SUFFIX) and name not in loaded:
            shadow.assign(network[name.removesuffix(averages.SUFFIX)])
    _Report(
        "Not loaded, so newly initialised",
        [
            w.name
            for w in model.Weights()
            if w.name not in loaded and not lora.IsAdapterWeight(w.name)
        ],
    )
    if not carried:
        _log.info("The optimiser, the schedule and the step start afresh.")
    return carried


def Pretrained(model: BaseModel) -> Arrays:
    """Returns the tasks' pretrained weights, each also under the name of its moving average."""
    entries = {}
    for task in model.tasks:
        for name, entry in lazy_arrays.Entries(task.PretrainedWeights()).items():
            entries[name] = entries[name + averages.SUFFIX] = entry
    return lazy_arrays.LazyArrays(entries)


def _LoadAll(model: BaseModel, prefix: Path, tensors: Arrays) -> set[str]:
    """Loads the network, the optimiser and the step, and returns the variables' names."""
    variables = checkpointer.Restorable(model, tensors)
    tensors = lora.Merged(tensors, keep=variables)
    matcher = _Matcher(model, prefix, tensors)
    with _AdvisingReset():
        matcher.CheckOnlyOrderDiffers(variables)
    values = _Values(matcher, variables, tensors)
    with _AdvisingReset():
        checkpointer.Assign(variables, prefix, values)
    _log.info("Loaded the network, the optimiser and the step from %s.", prefix)
    matcher.Report()
    _Report("In it, but not in this model", UnexpectedWeights(model, tensors))
    return set(variables)


@contextlib.contextmanager
def _AdvisingReset() -> Iterator[None]:
    try:
        yield
    except CheckpointMismatchError as error:
        advice = "Add --reset_trainer to load the weights that fit, and start the rest afresh."
        raise CheckpointMismatchError(f"{error}\n{advice}") from None


def _Matcher(model: BaseModel, prefix: Path, tensors: Arrays) -> NameMatcher:
    """Returns a NameMatcher, after refusing files that differ, except a matchable vocabulary."""
    matcher = NameMatcher(model, prefix, tensors)
    checkpointer.CheckAssets(model, prefix, tensors, any_vocabulary=matcher.matches_tokens)
    return matcher


def _Values(matcher: NameMatcher, variables: dict[str, tf.Variable], tensors: Arrays) -> Arrays:
    """The value for each variable that the checkpoint has under the same name."""
    return {name: matcher.Value(name, v, name) for name, v in variables.items() if name in tensors}


def _LoadNetwork(model: BaseModel, prefix: Path, tensors: Arrays) -> set[str]:
    """Loads the weights that fit, once their classes and tokens have been matched by name."""
    weights = {weight.name: weight.variable for weight in model.Weights()}
    matcher = _Matcher(model, prefix, tensors)
    values = _Values(matcher, weights, tensors)
    mismatches = {
        name: checkpointer.DescribeMismatch(name, v, values) for name, v in weights.items()
    }
    fitting = {name: variable for name, variable in weights.items() if not mismatches[name]}
    if not fitting:
        raise CheckpointMismatchError(
            f"No weight in {prefix} fits this model: {next(iter(mismatches.values()))}. If they "
            f"have other names, use {_RULES}."
        )
    checkpointer.Assign(fitting, prefix, values)
    _Report(f"Loaded from {prefix}", list(fitting))
    matcher.Report()
    for name in sorted(weights.keys() & tensors.keys() - fitting.keys()):
        _log.warning("%s.", mismatches[name])
    _Report("In it, but not in this model", UnexpectedWeights(model, tensors))
    return set(fitting)


def _LoadByRules(
    model: BaseModel, location: str, renames: Sequence[tuple[str, str]], exclusions: Sequence[str]
) -> set[str]:
    """Loads what one entry of `init_from_checkpoint_rules` selects, and returns the names."""
    prefix, tensors = checkpoint_folder.ReadFrom(location, "best")
    tensors = lora.Merged(tensors)
    matcher = NameMatcher(model, prefix, tensors)
    variables, values, unmatched = {}, {}, dict(renames)
    for weight in model.Weights():
        matches = [(regex, template, _Match(regex, weight.name)) for regex, template in renames]
        for regex, template, match in filter(lambda rule: rule[2], matches):
            unmatched.pop(regex, None)
            if weight.name in variables or any(_Match(skip, weight.name) for skip in exclusions):
                continue
            source = _Rename(template, match)
            if source not in tensors:
                raise CheckpointMismatchError(
                    f"{_RULES} takes {weight.name} from {source}, which is not in {prefix}."
                    f"{Suggest(source, tensors)}"
                )
            is_named_in_full = source == template.removesuffix(":0")
            variables[weight.name] = weight.variable
            values[weight.name] = matcher.Value(
                weight.name, weight.variable, source, trust_order=is_named_in_full
            )
    if unmatched or not variables:
        example = model.Weights()[0].name
        raise ParamsError(
            f"{_RULES}: {list(unmatched) or location} loads no variable, such as {example}."
        )
    checkpointer.Assign(variables, prefix, values)
    _Report(f"Loaded from {prefix}", list(variables))
    matcher.Report()
    return set(variables)


def _Match(regex: str, name: str) -> re.Match[str] | None:
    """Matches a weight's name with or without the `:0` that Lingvo's rules may expect."""
    try:
        return re.match(regex, name) or re.match(regex, f"{name}:0")
    except re.error as error:
        raise ParamsError(f"{_RULES}: {regex!r} is not a regular expression: {error}.") from None


def _Rename(template: str, match: re.Match[str] | None) -> str:
    """Fills a rule's template with the match's groups, by `%s` or by backreferences."""
    assert match is not None
    try:
        name = template % match.groups() if "%" in template else match.expand(template)
    except (TypeError, ValueError, re.error, IndexError):
        raise ParamsError(
            f"{_RULES}: {template!r} needs one %s for each group of {match.re.pattern!r}."
        ) from None
    return name.removesuffix(":0")


def UnexpectedWeights(model: BaseModel, tensors: Arrays) -> list[str]:
    """The weights in a checkpoint that the model does not have."""
    model_names = {weight.name for weight in model.Weights()}
    return sorted(name for name in tensors if name.endswith("/var") and name not in model_names)


def _Report(what: str, names: list[str]) -> None:
    """Names a few variables on the terminal, and all of them in the run's log."""
    if names:
        more = f" and {len(names) - 6} more (see control/log.txt)" if names[6:] else ""
        _log.info("%s: %s%s.", what, ", ".join(names[:6]), more)
    if names[6:]:
        _log.debug("%s: %s.", what, ", ".join(names))
