"""Classes and functions as text: `type/<module>/<name>`.

Opening a file must not run code that the file names. So text imports only lingo's own modules,
and otherwise reaches only TensorFlow's arithmetic and the modules that the user has imported.
"""

from __future__ import annotations

import importlib
import re
import sys
from typing import Any

from lingo import core
from lingo.core.params.errors import ParamsError

PREFIX = "type/"

_TENSORFLOW_MATHS = re.compile(r"tensorflow\.python\.ops\.(gen_)?(math_ops|nn_\w+|array_ops)")
_user_modules: set[str] = set()


def TrustModule(name: str) -> None:
    """Lets text name what this module defines. For modules that define layers or models."""
    _user_modules.add(name)


def Name(symbol: Any) -> str:
    """The text for a class or function, by its public module so that it outlives a file's move."""
    module = getattr(symbol, "__module__", None) or ""
    name = symbol.__qualname__
    for public in core.PublicNamesOf(module):
        if getattr(importlib.import_module(public), name, None) is symbol:
            module = public
            break
    return f"{PREFIX}{module}/{name}"


def Resolve(text: str) -> Any:
    """The class or function that `Name` wrote. `lingvo.` reads as `lingo.`."""
    module_name, _, name = text.removeprefix(PREFIX).partition("/")
    module_name = re.sub(r"^lingvo\.", "lingo.", module_name)
    found: Any
    if re.fullmatch(r"lingo\.(core|tasks)(\.[a-z]\w*)+", module_name):
        try:
            found = importlib.import_module(module_name)
        except ModuleNotFoundError:
            raise ParamsError(f"{text}: lingo has no module {module_name}.") from None
    elif _IsTrusted(module_name) and module_name in sys.modules:
        found = sys.modules[module_name]
    else:
        raise ParamsError(
            f"{text}: text may only name classes and functions of lingo and of your own imported "
            f"modules. If {module_name} is yours, add --model_imports={module_name}."
        )
    for part in name.split("."):
        found = None if part.startswith("__") else getattr(found, part, None)
    if not callable(found) or not _IsTrusted(getattr(found, "__module__", None) or ""):
        raise ParamsError(f"{text}: {module_name} defines no class or function {name}.")
    return found


def _IsTrusted(module: str) -> bool:
    return (
        module.startswith(("lingo.core.", "lingo.tasks."))
        or module in _user_modules
        or bool(_TENSORFLOW_MATHS.fullmatch(module))
    )
