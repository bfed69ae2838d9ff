"""Collects the overrides of a model's params from files, flags and keywords."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lingo.core.data.catalogue import cache
from lingo.core.model.model_params import BaseModelParams
from lingo.core.params import Params, ParamsError, settings, values
from lingo.core.params.params import _Lines
from lingo.core.params.settings import Setting, TypedSetting
from lingo.core.params.trees import HoldsParams
from lingo.errors import UserError
from lingo.runs.config import RunConfig

DERIVED, RECORDED = "the data", "the run's record"
"""The origins of what lingo worked out itself, and of what the user set in an earlier command."""


def FromConfig(config: RunConfig, defaults: Any, recipe: BaseModelParams | None) -> list[Setting]:
    """Returns a config's overrides: files, then text, then `overrides`, then shorthand flags.

    The overrides of a `--config` file come first, in the same order among themselves.
    """

    def Files(names: Iterable[str]) -> list[Setting]:
        files = (settings.ReadFile(Path(name).expanduser()) for name in names)
        return [setting for lines in files for setting in _WithoutDefaults(lines, defaults)]

    file, from_caller = config.config_file, Files(config.model_params_file_override)
    from_config_file: list[Setting] = Files(file.override_files) + file.overrides
    for text in config.model_params_override:
        from_caller += settings.Split(text, "--model_params_override")
    if isinstance(config.overrides, Mapping):
        from_caller += (settings.Typed(key, x, "overrides") for key, x in config.overrides.items())
    else:
        from_caller += config.overrides
    for setting in _ShorthandSettings(config, defaults, recipe):
        if (flag := setting.origin.removeprefix("--")) in file.flags:
            from_config_file.append(dataclasses.replace(setting, origin=file.origins[flag]))
        else:
            from_caller.append(setting)
    return from_config_file + from_caller


def AsText(setting: Setting) -> list[tuple[str, str]]:
    """Returns the keys and texts to record for a setting. Sub-params give one for each leaf."""
    if not (isinstance(setting, TypedSetting) and HoldsParams(setting.value)):
        return [(setting.key, setting.text)]
    lines = dict(_Lines(setting.value, setting.key))
    classes = [key for key in lines if key.endswith(".cls")]  # Each comes before its own params.
    order = sorted(classes, key=lambda key: key.count(".")) + list(lines)
    return [(key, lines[key]) for key in dict.fromkeys(order)]


def Brief(setting: Setting) -> str:
    """Returns a setting's text for a message, cut short if its value is long."""
    return str(setting) if len(setting.text) <= 200 else f"{setting.key} : {setting.text[:60]}..."


def _ShorthandSettings(
    config: RunConfig, defaults: Any, recipe: BaseModelParams | None
) -> Iterator[Setting]:
    """Yields the overrides that flags such as `--max_steps` and `--data_dir` are short for."""
    if source := config.pretrained_source:
        if "task" not in defaults or "pretrained" not in defaults.task:
            raise UserError(
                f"--pretrained has no effect: {defaults.model} starts from no published model. "
                "Choose one that has pretrained in its name from --mode=list."
            )
        yield settings.Typed("task.pretrained", source, "--pretrained")
    if config.max_steps is not None:
        yield Setting("train.max_steps", str(config.max_steps), "--max_steps")
    if config.init_from:
        source = str(config.init_from)
        yield settings.Typed("train.init_from_checkpoint_override", source, "--init_from")
    if config.reset_trainer:
        yield settings.Typed("train.reset_trainer", True, "--reset_trainer")
    if config.precision:
        tasks = ["task"]
        if "task_params" in defaults:
            tasks = [f"task_params.{name}" for name in defaults.task_params.GetKeys()]
        dtype = values.Format(None) if config.precision == "float32" else config.precision
        yield from (Setting(f"{task}.fprop_dtype", dtype, "--precision") for task in tasks)
    if config.data_dir or config.download:
        yield from _DataDirSettings(config, defaults, recipe)
    if config.encoding:
        inputs = defaults.cls.InputsOf(defaults.input)
        keys = [InputKey(task, "encoding") for task, p in inputs.items() if "encoding" in p]
        if not keys:
            raise UserError(
                f"--encoding has no effect: the input of {defaults.model} reads no text."
            )
        yield from (settings.Typed(key, config.encoding, "--encoding") for key in keys)


def Effective(overrides: Iterable[Setting], params: Params) -> list[Setting]:
    """Returns the overrides without those that a later one replaces, under any alias."""
    kept: dict[str, Setting] = {}
    for setting in overrides:
        key = params._CanonicalKey(setting.key)
        kept.pop(key, None)
        kept[key] = setting
    return list(kept.values())


def Replaces(new: Setting, old: Setting, params: Params) -> bool:
    """Whether `new` sets what `old` set, or swaps the sub-params that hold it."""
    key, old_key = params._CanonicalKey(new.key).removesuffix(".cls"), params._CanonicalKey(old.key)
    return f"{old_key}.".startswith((f"{key}.", f"{key}["))


def ChoseClassOf(swap: Setting, inner: Setting, params: Params) -> bool:
    """Whether `swap` chose the class of some sub-params, in which `inner` names a param."""
    key, inner_key = (params._CanonicalKey(s.key).removesuffix(".cls") for s in (swap, inner))
    try:
        params.Get(inner_key)
        return inner_key != key and isinstance(params.Get(key), Params)
    except ParamsError:
        return False


def HeldOutSet(setting: Setting, params: Params, names: Iterable[str]) -> str | None:
    """The held-out set whose input a setting such as `dev.batch_size` addresses, if any."""
    head = setting.key.partition(".")[0]
    if head in params or head in params._ALIASES:
        return None
    return next((name for name in names if name.lower() == head), None)


def InputKey(task: str, name: str) -> str:
    """The key of a param of a task's input. In a model of one task, `task` is ""."""
    return f"input.{task}.{name}" if task else f"input.{name}"


def ChoosesData(name: str, training: Any, held_out: Any) -> bool:
    """Whether an input's param selects examples, so that its override applies to one set only.

    That holds for the input's `CHOOSING_PARAMS`, and for params to which the model gives different
    values in the two sets, except lingo's own sizes such as `batch_size`.
    """
    if name in held_out.cls.CHOOSING_PARAMS:
        return True
    if name not in training or name not in held_out:
        return False
    ours, theirs = training._values[name], held_out._values[name]
    if isinstance(ours, Params) or values.Format(ours) == values.Format(theirs):
        return False
    classes = (c for c in type(held_out).__mro__ if c.__module__.startswith("lingo."))
    is_users_own = not any(name in vars(c)["_class_fields"] for c in classes)
    is_path_or_class = isinstance(ours or theirs, (str, type))
    return is_users_own or is_path_or_class or name.endswith("seed")


def _WithoutDefaults(lines: list[Setting], defaults: Params) -> list[Setting]:
    """Returns only the edited lines, if `lines` are a whole `params.txt`.

    The other lines describe the training input, and would turn the held-out sets into it.
    """
    if not any(line.key == "cls" for line in lines):
        return lines
    unchanged = {str(setting) for setting in settings.Split(defaults.ToText())}
    return [line for line in lines if str(line) not in unchanged]


def _DataDirSettings(
    config: RunConfig, defaults: Any, recipe: BaseModelParams | None
) -> list[Setting]:
    """Returns the settings of each input's `data_dir` that `--data_dir` or `--download` implies."""
    flag = "--data_dir" if config.data_dir else "--download"
    found: list[Setting] = []
    for task, p in defaults.cls.InputsOf(defaults.input).items():
        if "data_dir" in p and (config.data_dir or p.cls.DOWNLOAD_FOLDER):
            folder = config.data_dir or p.data_dir or cache.UserFolder() / p.cls.DOWNLOAD_FOLDER
            found.append(settings.Typed(InputKey(task, "data_dir"), str(folder), flag))
    has_own_download = recipe and type(recipe).Download is not BaseModelParams.Download
    if not found and (config.data_dir or not has_own_download):
        lacks = "no param data_dir" if config.data_dir else "nothing to download"
        raise UserError(f"{flag} has no effect: the input of {defaults.model} has {lacks}.")
    return found
