"""Writes the generated pages of docs/reference from the code's docstrings, params and flags.

Usage: python tools/write_reference.py
"""

from __future__ import annotations

import argparse
import collections
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import tensorflow as tf

from lingo import commands, datasets, model_registry, trainer
from lingo.core.base.initializers import WeightInit
from lingo.core.base.layer import BaseLayer
from lingo.core.base.weight_noise import WeightNoise
from lingo.core.layers import activations
from lingo.core.layers.recurrent.cell import RNNCellStateInit
from lingo.core.lingvo import py_utils
from lingo.core.model.lora import LoraParams
from lingo.core.model.train_params import EvalParams, RunParams, TrainParams
from lingo.core.params import Params, hints, symbols, trees
from lingo.core.testing import public_layers

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"

_NOTICE = "<!-- Generated from the code by `python tools/write_reference.py`. Do not edit. -->"
_TASK_MODULES = ["lingo.tasks.lm.layers"]
_ALIASES = {activations.Activation: "activation", activations.GatedActivation: "gated activation"}
_FAMILIES = {
    "image": "picture models",
    "text": "text classifiers",
    "lm": "language models",
    "mt": "translation models",
    "asr": "speech recognisers",
    "car": "3D detectors",
    "volume": "volume segmenters",
}
"""Maps each package of `lingo.tasks` that has a page to what its models are called."""

_LAYERS = f"""\
Build a layer with `Layer.Params().Set(...).Instantiate()`, and call it with
`FPropDefaultTheta(...)`. Each entry lists the params and methods that the layer adds or changes;
the rest are those of the layer that it extends.
[Writing a layer](../guides/writing-a-layer.md) shows how to add your own.

An *activation* is {hints.Describe(activations.Activation)}.
A *gated activation* is {hints.Describe(activations.GatedActivation)}."""

_HELPERS = """\
These are the functions of `lingo.core.py_utils`, for writing layers and their tests. Most have
Lingvo's names, and [the guide to porting](../guides/from-lingvo.md#helpers) says where they
differ."""

_OPTIMIZERS = """\
The param `train.optimizer` holds the optimiser. In Python, set it to `optimizer.AdamW.Params()` or
the like. In an [override](command-line.md#overrides), name its class and then set its params, as in
`train.optimizer:AdamW; train.optimizer.beta2:0.95`. An optimiser also has the params of the one
that it extends."""

_SCHEDULES = """\
The param `train.lr_schedule` holds the schedule. The learning rate of a step is
`train.learning_rate` times the schedule's value at that step. In Python, set it to
`schedule.CosineSchedule.Params()` or the like. In an [override](command-line.md#overrides), name
its class, as in `train.lr_schedule:CosineSchedule`. To plot one, instantiate it and call
`Value(step)`."""

_READING = """\
Each entry lists the params that a class adds or changes, and it also has those of the class that it
extends. A param that has the same key in every registered model is shown with that key, ready for
an [override](command-line.md#overrides). The defaults here are those of the class. A model may set
other values, or work them out from your data: `lingo --model=NAME --mode=inspect_params` prints
those that it will use."""

_FLAGS = """\
`lingo --help` prints this list. [The command line](command-line.md) explains the modes, overrides
and config files. A flag that takes `BOOL` may stand alone, or take `=true` or `=false`. A flag that
is for certain modes is refused in the others."""

_MODELS = """\
`lingo --mode=list` prints this list. The last column leads to each model's params, and the
[results](../results.md) have the models' scores."""


class _Page(NamedTuple):
    """A page that describes classes and functions, which `members` holds by their full names."""

    title: str
    introduction: str
    members: dict[str, Any]


def Render() -> dict[str, str]:
    """The text of each generated page, by its file's name."""
    pages = {name: _ClassPage(name, page) for name, page in _Pages().items()}
    pages |= {"flags.md": _FlagPage(), "models.md": _ModelPage()}
    return {name: _Join(blocks, name) for name, blocks in pages.items()}


def _Join(blocks: Iterator[str], page: str) -> str:
    title, *rest = filter(None, blocks)
    return "\n\n".join([title, _NOTICE, *rest]).replace(f"]({page}#", "](#") + "\n"


@functools.cache
def _Pages() -> dict[str, _Page]:
    """The pages that describe classes, by their files' names."""
    layers = {
        "lingo.core.base_layer.BaseLayer": BaseLayer,
        **{
            name: member
            for name, member in public_layers.PublicMembers(*_TASK_MODULES).items()
            if inspect.isfunction(member) or _IsLayer(member)
        },
        "lingo.core.py_utils.WeightInit": WeightInit,
        "lingo.core.py_utils.RNNCellStateInit": RNNCellStateInit,
    }
    training: dict[str, Any] = {
        _FullName(cls): cls for cls in (TrainParams, EvalParams, LoraParams)
    }
    training |= _Exported("base_model", "early_stop", "decoding", "learner", "task_scheduler")
    training |= _Exported("classifier", "gshard_builder") | {_FullName(WeightNoise): WeightNoise}
    del training[_FullName(RunParams)]  # So that the table of `TrainParams` has all of `train`.
    inputs = _Exported("base_input_generator", "catalogue", "tokenizers")
    for name, cls in _Exported("pretrained").items():
        (inputs if name.endswith("Tokenizer") else training)[name] = cls
    pages = {
        "layers.md": _Page("Layers", _LAYERS, layers),
        "helpers.md": _HelpersPage(),
        "optimizers.md": _Page("Optimisers", _OPTIMIZERS, _Exported("optimizer")),
        "schedules.md": _Page("Learning-rate schedules", _SCHEDULES, _Exported("schedule")),
        "training-params.md": _Page("Params of training and evaluation", _READING, training),
        "input-params.md": _Page("Params of inputs and tokenizers", _READING, inputs),
    }
    for family, noun in _FAMILIES.items():
        classes = {
            _FullName(cls): cls
            for cls in _KeysOfClasses()
            if cls.__module__.startswith(f"lingo.tasks.{family}.")
            and not cls.__name__.startswith("_")
            and cls not in layers.values()
        }
        introduction = f"{_READING}\n\n[The list of models](models.md) says which classes each has."
        members = dict(sorted(classes.items()))
        pages[f"{family}-params.md"] = _Page(f"Params of the {noun}", introduction, members)
    return pages


def _HelpersPage() -> _Page:
    """Describes the functions of `py_utils` that lingo defines, and names its other members."""
    members, others = {}, []
    for name in py_utils.__all__:
        member = getattr(py_utils, name)
        is_own_function = inspect.isfunction(member) and member.__module__.startswith("lingo.")
        if is_own_function or member is py_utils.WeightParams:
            members[f"lingo.core.py_utils.{name}"] = member
        else:
            others.append(f"`{name}`")
    return _Page("Helpers", f"{_HELPERS}\n\nThe module also has {', '.join(others)}.", members)


def _Exported(*modules: str) -> dict[str, Any]:
    """The classes with params that these modules of `lingo.core` export, by their full names."""
    classes = {}
    for path in (f"lingo.core.{name}" for name in modules):
        module = importlib.import_module(path)
        for name in module.__all__:
            if _ParamsOf(member := getattr(module, name)) is not None:
                classes[f"{path}.{name}"] = member
    return classes


def _Trees(model: str) -> list[Params]:
    """A registered model's params, once for each of its data sets."""
    names = datasets.GetDatasets(model_registry.GetClass(model))
    return [model_registry.GetParams(model, name) for name in names]


def _OwnModels() -> dict[str, str]:
    """Maps each of lingo's models to its description. A test may have registered others."""
    return {
        name: description
        for name, description in model_registry.ListModels().items()
        if model_registry.GetClass(name).__module__.startswith("lingo.")
    }


@functools.cache
def _KeysOfClasses() -> dict[type, set[str]]:
    """Maps each class in a registered model, and each of its bases, to the keys that hold it."""
    keys = collections.defaultdict(set)

    def Note(key: str, value: Any) -> bool:
        if trees.IsParams(value):
            for cls in _ClassOf(value).__mro__:
                if _ParamsOf(cls) is not None:
                    keys[cls].add(re.sub(r"^task\.(?=train\b)", "", key))
        return True

    for model in _OwnModels():
        for tree in _Trees(model):
            if "task" in tree:  # The keys of a model with several tasks depend on their names.
                for key in ("task", "input"):
                    trees.Visit(key, tree.Get(key), lambda *_: None, Note, None)
    return keys


@functools.cache
def _Homes() -> dict[Any, tuple[str, str]]:
    """Maps each class or function to the page and the name under which it is described."""
    homes: dict[Any, tuple[str, str]] = {}
    for file, page in _Pages().items():
        for name, member in page.members.items():
            homes.setdefault(member, (file, name))  # Of several names, the first counts.
    return homes


def _IsLayer(member: Any) -> bool:
    return inspect.isclass(member) and issubclass(member, BaseLayer)


def _ParamsOf(cls: Any) -> type[Params] | None:
    """The Params class of `cls`, which may itself be a group of params such as `TrainParams`."""
    params = getattr(cls, "Params", cls)
    return params if inspect.isclass(params) and issubclass(params, Params) else None


def _ClassOf(params: Params) -> Any:
    return params.Get("cls") if "cls" in params else type(params)


def _FullName(cls: type) -> str:
    return symbols.Name(cls).removeprefix(symbols.PREFIX).replace("/", ".")


def _ClassPage(file: str, page: _Page) -> Iterator[str]:
    """A table of contents, and then a section for each module with an entry for each member."""
    modules: dict[str, dict[str, Any]] = {}
    for name, member in page.members.items():
        module, _, last = name.rpartition(".")
        modules.setdefault(module, {})[last] = member
    yield f"# {page.title}"
    yield page.introduction
    contents = [
        [f"`{module}`", ", ".join(_Link(member, name) for name, member in members.items())]
        for module, members in modules.items()
    ]
    yield _Table(["module", "contents"], contents)
    for module, members in modules.items():
        described = [x for name, x in members.items() if _Homes()[x][1] == f"{module}.{name}"]
        if described:
            yield f"## {module}"
            yield _Markdown(importlib.import_module(module).__doc__)
        for member in described:
            yield from _Entry(member, file)


def _Entry(member: Any, file: str) -> Iterator[str]:
    yield f"### {_Short(_Homes()[member][1])}"
    if inspect.isfunction(member):
        yield f"**`{member.__name__}({_Parameters(member)})`**"
    yield _Markdown(member.__doc__)
    if _ParamsOf(member) is None or member is WeightInit:  # Its docstring lists its constructors.
        return
    parents = _Parents(member)
    links = [_Link(parent) for parent in parents if parent is not BaseLayer]
    notes = [f"Extends {' and '.join(links)}."] if links else []
    if inspect.isabstract(member):
        notes.append("It is abstract.")
    yield " ".join(notes)
    keys = _KeysOfClasses().get(member, ()) if file.endswith("-params.md") else ()
    prefix = f"{min(keys)}." if len(keys) == 1 else ""
    yield _Table(["param", "type", "default", "meaning"], list(_Fields(member, parents, prefix)))
    if file == "layers.md" and _IsLayer(member):
        yield from _Methods(member, parents)


def _Parents(cls: type) -> list[type]:
    """The nearest bases of `cls` that have entries of their own."""
    parents: list[type] = []
    for base in cls.__mro__[1:]:
        if base in _Homes() and not any(issubclass(parent, base) for parent in parents):
            parents.append(base)
    return parents


def _Fields(cls: type, parents: list[type], prefix: str) -> Iterator[list[str]]:
    """A row for each param that `cls` adds to those of its parents, or gives another default."""
    params, *others = [kind() for x in (cls, *parents) if (kind := _ParamsOf(x))]
    inherited = {(name, repr(value)) for other in others for name, value in other.IterParams()}
    for name, value in params.IterParams():
        if name == "cls" or (name, repr(value)) in inherited or (name == "name" and parents):
            continue
        field = params._fields[name]
        try:
            hints.Check(value, field.hint)
            default = f"`{_Show(value)}`"
        except hints.TypeMismatch:
            default = "required"
        yield [f"`{prefix}{name}`", _Type(field.hint), default, _Escaped(field.doc)]


def _FlagPage() -> Iterator[str]:
    yield "# Flags"
    yield _FLAGS
    for group in trainer._Parser()._action_groups:
        actions = [action for action in group._group_actions if action.dest != "help"]
        if actions:
            yield f"## {str(group.title).capitalize()}"
            yield _Table(["flag", "takes", "meaning"], [_FlagRow(action) for action in actions])


def _FlagRow(action: argparse.Action) -> list[str]:
    values = action.choices or [action.metavar or action.dest.upper()]
    sentences = [_Escaped(str(action.help).replace(": %(choices)s", ""))]
    if isinstance(action, argparse._AppendAction):
        sentences.append("It may be given several times.")
    if modes := commands._MODES_OF_FLAG.get(action.dest):
        sentences.append(f"Modes: {', '.join(f'`{mode}`' for mode in modes)}.")
    return [
        ", ".join(f"`{name}`" for name in action.option_strings),
        ", ".join(f"`{value}`" for value in values),
        re.sub(r"--\w+(=\w+)?", r"`\g<0>`", " ".join(sentences)),
    ]


def _ModelPage() -> Iterator[str]:
    yield "# Models"
    yield _MODELS
    rows = []
    for model, description in _OwnModels().items():
        tree = model_registry.GetParams(model, "Train")
        parts = [tree.Get(key) for key in ("task", "input")] if "task" in tree else [tree]
        classes = [_ClassOf(part) for part in parts]
        links = [_Link(cls, cls.__name__) for cls in classes if cls in _Homes()]
        rows.append([f"`{model}`", _Escaped(description), ", ".join(links)])
    yield _Table(["model", "what it is", "params of its task and input"], rows)


def _Methods(cls: type, parents: list[type]) -> Iterator[str]:
    """The documented methods of `cls` and of its bases that have no entry of their own."""
    own = [base for base in cls.__mro__ if not any(base in x.__mro__ for x in [*parents, object])]
    for name in dict.fromkeys(name for base in reversed(own) for name in vars(base)):
        method = getattr(cls, name)
        is_method = inspect.isfunction(method) or inspect.ismethod(method)
        doc = next(filter(None, (getattr(b, name).__doc__ for b in own if name in vars(b))), None)
        if is_method and doc and not name.startswith("_"):
            yield f"**`{name}({_Parameters(method)})`**"
            yield _Markdown(doc)


def _Parameters(method: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(method).parameters.values()
        if parameter.name != "self"
    ]
    # A function or an enum is shown by its name, without the address or number in its repr.
    return re.sub(r"<(?:function )?([\w.]+)[^>]*>", r"\1", str(inspect.Signature(parameters))[1:-1])


def _Type(hint: Any) -> str:
    origin, args = get_origin(hint), get_args(hint)
    if len(hints.Alternatives(hint)) > 1:
        return " or ".join(map(_Type, args))
    if origin is Annotated:
        return " ".join([_Type(args[0]), *map(str, args[1:])]).replace(">=", "≥").replace("<=", "≤")
    if origin is Literal:
        return _ALIASES.get(hint) or " or ".join(map(repr, args))
    if hints.IsCallable(hint):
        return "function"
    if (container := hints.Container(hint)) and args:
        return f"{container.__name__}[{', '.join(map(_Type, args))}]"
    if _ParamsOf(hint) is not None:
        described = [x for x in (hint._owner or hint).__mro__ if x in _Homes()]
        if described and described[0] is not BaseLayer:
            return _Link(described[0], f"{described[0].__name__}{'.Params' if hint._owner else ''}")
    return {...: "...", type(None): "None"}.get(hint) or hint.__qualname__


def _Show(value: Any) -> str:
    if isinstance(value, WeightInit):
        return f"WeightInit(method={value.method!r}, scale={value.scale})"
    if isinstance(value, Params):
        return f"{type(value).__qualname__}({', '.join(_Changes(value, type(value)()))})"
    if isinstance(value, tf.DType):
        return f"tf.{value.name}"
    return value.__name__ if callable(value) else repr(value)


def _Changes(params: Params, defaults: Params) -> Iterator[str]:
    for name, value in params.IterParams():
        default = defaults.Get(name)
        if isinstance(value, Params) and type(value) is type(default):
            yield from (f"{name}.{change}" for change in _Changes(value, default))
        elif value != default:
            yield f"{name}={_Show(value)}"


def _Markdown(docstring: str | None) -> str:
    """A docstring, with its examples fenced and its `Args:` and the like as lists."""
    paragraphs = []
    for paragraph in inspect.cleandoc(docstring or "").split("\n\n"):
        head, _, body = paragraph.partition("\n")
        if re.fullmatch(r"[A-Z]\w+:", head):
            text = re.sub(r"\n +", " ", textwrap.dedent(body))
            listed, count = re.subn(r"(?m)^([*\w., ]*\w): ", r"- `\1`: ", text)
            is_list = head != "Returns:" and count
            paragraph = f"{head}\n\n{listed}" if is_list else f"{head} {text}"
        elif paragraph.lstrip().startswith(">>>"):
            paragraph = f"```pycon\n{textwrap.dedent(paragraph)}\n```"
        paragraphs.append(paragraph if paragraph.startswith("```") else _Escaped(paragraph))
    return "\n\n".join(paragraphs)


def _Escaped(text: str) -> str:
    """`text` with each `<name>` outside code escaped, since Markdown would take it for HTML."""
    return re.sub(r"`[^`]*`|<(?=[\w/])", lambda x: "&lt;" if x[0] == "<" else x[0], text)


def _Table(header: list[str], rows: list[list[str]]) -> str:
    def Line(cells: list[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", "\\|") for c in cells) + " |"

    return "\n".join(map(Line, [header, ["---"] * len(header), *rows])) if rows else ""


def _Short(name: str) -> str:
    return re.sub(r"^lingo\.(core|tasks)\.", "", name)


def _Link(member: Any, text: str = "") -> str:
    file, name = _Homes()[member]
    return f"[{text or _Short(name)}]({file}#{_Short(name).replace('.', '').lower()})"


if __name__ == "__main__":
    for name, text in Render().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
