"""How flags are read: their types, and errors that are short."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

from lingo.commands import config_file
from lingo.core import text_files
from lingo.core.params import hints, values
from lingo.errors import Suggest, UserError

_MOST_DEVICES = 4096


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, and answers a mistake in a line."""

    def __init__(self, **options: Any) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=layout, **options)

    def parse_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        """The flags, laid over those of any `--config` file. `config` is what is left of that."""
        try:
            parsed = self._Parse(args, namespace)
            path, parsed.config = getattr(parsed, "config", None), config_file.Config()
            if path:
                # argparse gives no default to a name that has a value, so this shows what is typed.
                typed = vars(self._Parse(args, argparse.Namespace(**dict.fromkeys(vars(parsed)))))
                config = parsed.config = config_file.Read(path, self._Settable(), self._Parse)
                config.flags = {key: x for key, x in config.flags.items() if typed[key] is None}
                vars(parsed).update(config.flags)
        except UserError as error:
            self.exit(2, f"Error: {error}\n")
        return parsed

    def _Parse(self, args: Sequence[str] | None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args(args, namespace)
        if unknown:
            word = unknown[0].partition("=")[0]
            known = [f"--{name}" for name in vars(parsed)]
            self.error(f"there is no flag {word}.{Suggest(word, known)} --help lists them.")
        return parsed

    def _Settable(self) -> dict[str, argparse.Action]:
        actions = [action for action in self._actions if action.dest not in ("help", "config")]
        return {name.lstrip("-"): action for action in actions for name in action.option_strings}

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _Typed(text: str, hint: Any) -> Any:
    try:
        return values.Parse(text, hint)
    except hints.Misfit:
        raise argparse.ArgumentTypeError(f"expected {hints.Describe(hint)}, not {text!r}") from None


def Seed(text: str) -> int:
    """TensorFlow takes seeds modulo 2³¹ - 1, so larger ones would repeat smaller ones."""
    return int(_Typed(text, Annotated[int, hints.Range(at_least=0, below=2**31 - 1)]))


def Size(text: str) -> int:
    """A number of devices or processes. One beyond any cluster would take minutes to refuse."""
    return int(_Typed(text, Annotated[int, hints.Range(at_least=1, at_most=_MOST_DEVICES)]))


def Count(text: str) -> int:
    return int(_Typed(text, Annotated[int, hints.Range(at_least=0, at_most=_MOST_DEVICES)]))


def Seconds(text: str) -> float:
    return float(_Typed(text, hints.Positive))


def Encoding(text: str) -> str:
    """Python's own name for an encoding, so that two spellings of one are the same setting."""
    try:
        return text_files.CodecName(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def Folder(text: str) -> Path:
    """An absolute path. The shell leaves a `~` after `=` as it is."""
    if not text:
        raise argparse.ArgumentTypeError("expected a path, but it is empty")
    if "://" in text:  # Or gs://bucket would quietly become a local folder named `gs:`.
        raise argparse.ArgumentTypeError(f"expected a local path, not {text!r}. Mount it first.")
    return Path(os.path.normpath(Path(text).expanduser().absolute()))


SWITCH: dict[str, Any] = {
    "nargs": "?",
    "const": True,
    "default": False,
    "type": lambda text: _Typed(text, bool),
    "metavar": "BOOL",
}
"""For a flag that may stand alone, or say `=true` or `=false`."""
