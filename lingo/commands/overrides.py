"""The settings that a command line lays over a registered model's params."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lingo import model_registry
from lingo.core.params import Params, ParamsError, settings, values
from lingo.core.params.settings import Setting
from lingo.errors import UserError


def FromFlags(args: argparse.Namespace, defaults: Params) -> list[Setting]:
    """Files, then `--model_params_override`, then the flags that are short for a param.

    Those of a `--config` file come in that order too, before any of the command line's.
    """

    def Files(names: Iterable[str] | None) -> list[Setting]:
        files = (settings.ReadFile(Path(name).expanduser()) for name in names or ())
        return [setting for lines in files for setting in _WithoutDefaults(lines, defaults)]

    config, typed = args.config, Files(args.model_params_file_override)
    found: list[Setting] = Files(config.override_files) + config.overrides
    for text in args.model_params_override or ():
        typed += settings.Split(text, "--model_params_override")
    typed += getattr(args, "swept", ())  # A sweep gives these to its trial.
    for setting in _ShortSettings(args, defaults):
        if (flag := setting.origin.removeprefix("--")) in config.flags:
            found.append(dataclasses.replace(setting, origin=config.origins[flag]))
        else:
            typed.append(setting)
    return found + typed


def _ShortSettings(args: argparse.Namespace, defaults: Params) -> list[Setting]:
    short = {
        "--max_steps": ("train.max_steps", args.max_steps),
        "--init_from": ("train.init_from_checkpoint_override", _Quoted(args.init_from)),
        "--reset_trainer": ("train.reset_trainer", "True" if args.reset_trainer else None),
    }
    found = [Setting(key, text, flag) for flag, (key, text) in short.items() if text is not None]
    found += _PrecisionSettings(args, defaults) + _DataDirSettings(args, defaults)
    return found + _EncodingSettings(args, defaults)


def InForce(overrides: Iterable[Setting], params: Params) -> list[Setting]:
    """Without those that a later one replaces, under either spelling of its key."""
    kept: dict[str, Setting] = {}
    for setting in overrides:
        key = params._Home(setting.key)
        kept.pop(key, None)
        kept[key] = setting
    return list(kept.values())


def Replaces(new: Setting, old: Setting, params: Params) -> bool:
    """Whether `new` sets what `old` set, or swaps the sub-params that hold it."""
    key, old_key = params._Home(new.key).removesuffix(".cls"), params._Home(old.key)
    return f"{old_key}.".startswith((f"{key}.", f"{key}["))


def Holds(swap: Setting, inner: Setting, params: Params) -> bool:
    """Whether `swap` chose the class of some sub-params, in which `inner` names a param."""
    key, inner_key = (params._Home(s.key).removesuffix(".cls") for s in (swap, inner))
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
    """Whether a param of an input chooses examples, so that its override must stay in its set.

    Besides those that the input declares, they are the ones that the model's code sets apart for
    each set, unless they are among lingo's own sizes, such as `batch_size`.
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


def Changes(old_text: str, new_text: str, limit: int = 12) -> str:
    """A line for each param that differs between two `params.txt`s."""
    old, new = ({s.key: s.text for s in settings.Split(side)} for side in (old_text, new_text))
    keys = sorted(key for key in old | new if old.get(key) != new.get(key))
    keys = [key for key in keys if not key.startswith("cluster.")]  # It does not change the result.
    keys.sort(key=lambda key: key not in old or key not in new)
    lines = [f"  {key}: {old.get(key, '(none)')} -> {new.get(key, '(none)')}" for key in keys]
    return "\n".join(lines[:limit] + [f"  and {len(lines) - limit} more"] * (len(lines) > limit))


def _WithoutDefaults(lines: list[Setting], defaults: Params) -> list[Setting]:
    """Of a whole `params.txt`, only the lines that were edited.

    The rest describe the training input, and would turn the held-out sets into it.
    """
    if not any(line.key == "cls" for line in lines):
        return lines
    unchanged = {str(setting) for setting in settings.Split(defaults.ToText())}
    return [line for line in lines if str(line) not in unchanged]


def _PrecisionSettings(args: argparse.Namespace, defaults: Any) -> list[Setting]:
    if not args.precision:
        return []
    tasks = ["task"]
    if "task_params" in defaults:
        tasks = [f"task_params.{name}" for name in defaults.task_params.GetKeys()]
    dtype = values.Format(None) if args.precision == "float32" else args.precision
    return [Setting(f"{task}.fprop_dtype", dtype, "--precision") for task in tasks]


def _DataDirSettings(args: argparse.Namespace, defaults: Any) -> list[Setting]:
    if not args.data_dir and not args.download:
        return []
    from lingo.core.data.catalogue import cache  # It imports TensorFlow.

    flag = "--data_dir" if args.data_dir else "--download"
    found = []
    for task, p in defaults.cls.InputsOf(defaults.input).items():
        if "data_dir" in p and (args.data_dir or p.cls.DOWNLOAD_FOLDER):
            folder = args.data_dir or p.data_dir or cache.UserFolder() / p.cls.DOWNLOAD_FOLDER
            key = InputKey(task, "data_dir")
            found.append(Setting(key, values.Format(str(folder)), flag))
    if not found and (args.data_dir or not _HasOwnDownload(defaults.model)):
        lacks = "no param data_dir" if args.data_dir else "nothing to download"
        raise UserError(f"{flag} has no effect: the input of {defaults.model} has {lacks}.")
    return found


def _EncodingSettings(args: argparse.Namespace, defaults: Any) -> list[Setting]:
    if not args.encoding:
        return []
    tasks = [task for task, p in defaults.cls.InputsOf(defaults.input).items() if "encoding" in p]
    if not tasks:
        raise UserError(f"--encoding has no effect: the input of {defaults.model} reads no text.")
    text = values.Format(args.encoding)
    return [Setting(InputKey(task, "encoding"), text, "--encoding") for task in tasks]


def _HasOwnDownload(model: str | None) -> bool:
    from lingo.core.model.model_params import BaseModelParams  # It imports TensorFlow.

    return bool(model and model_registry.GetClass(model).Download is not BaseModelParams.Download)


def _Quoted(path: Path | None) -> str | None:
    return None if path is None else values.Format(str(path))
