"""Each class that Lingvo has too takes all of Lingvo's fields, with Lingvo's defaults."""

import fnmatch
import importlib
import json

import pytest
import tensorflow as tf

from lingo.core import hyperparams, py_utils

DIFFERENT_ON_PURPOSE = {
    "core.base_model.BaseModel.input": "Each kind of model declares its own kind of input.",
    "core.base_model.BaseModel.train.*": "Each kind of model has one home for these.",
    "core.base_model.SingleTaskModel.train.*": "This is task.train, with the task's defaults.",
    "tasks.image.input_generator._MnistInputBase.batch_size": "Both subclasses have this default.",
    "core.base_model.MultiTaskModel.train.early_stop": "It has a task's default, which is off.",
    "core.base_model.MultiTaskModel.train.init_from_checkpoint_override": "Likewise.",
    "*.metric_history.*": "The task's main metric is the default, with its direction.",
    "core.base_model.*Model.model": "The registered name is a string, empty if there is none.",
}
"""The reason for each default that differs, by a pattern of its class and key."""


def Ours(name):
    module, _, cls = f"lingo.{name}".rpartition(".")
    try:
        return getattr(importlib.import_module(module), cls, None)
    except ModuleNotFoundError as error:
        if error.name and not f"{module}.".startswith(f"{error.name}."):
            raise
        return None


def Tag(value):
    return next((k for k in value if k.startswith("$")), None) if isinstance(value, dict) else None


def Flattened(fields, prefix=""):
    """The fields under dotted keys, with no `$group` left."""
    flat = {}
    for key, value in fields.items():
        is_group = Tag(value) == "$group"
        flat |= Flattened(value["$group"], f"{prefix}{key}.") if is_group else {prefix + key: value}
    return flat


def Theirs(recorded, name):
    entry = recorded[name]
    inherited = Theirs(recorded, entry["base"]) if entry["base"] else {}
    return Overridden(inherited | Flattened(entry["fields"]), entry["overrides"])


def Overridden(fields, overrides):
    """An override may replace a group by a value, or a value by a group."""
    flat = Flattened(overrides)

    def IsReplaced(key):
        return any(key.startswith(f"{o}.") or o.startswith(f"{key}.") for o in (*overrides, *flat))

    return {key: value for key, value in fields.items() if not IsReplaced(key)} | flat


def Decoded(value):
    match Tag(value):
        case "$tuple":
            return Decoded(value["$tuple"])
        case "$dict":
            return {key: Decoded(item) for key, item in value["$dict"].items()}
        case "$dtype":
            return tf.as_dtype(value["$dtype"])
        case "$init":
            return getattr(py_utils.WeightInit, value["$init"])(**value["args"])
    return list(map(Decoded, value)) if isinstance(value, list) else value


def Listed(value):
    return list(map(Listed, value)) if isinstance(value, (list, tuple)) else value


def Differences(params, fields):
    """`(key, what is wrong)` for each of Lingvo's fields that `params` has otherwise, or lacks."""
    for key, theirs in fields.items():
        try:
            ours = params.Get(key)
        except hyperparams.ParamsError:
            yield key, f"is missing, and {theirs} in Lingvo"
            continue
        if Tag(theirs) != "$params":
            wanted = Decoded(theirs)
            if (ours is None) != (wanted is None) or Listed(ours) != wanted:
                yield key, f"is {ours!r}, but {wanted!r} in Lingvo"
        elif cls := Ours(theirs["$params"]):
            if getattr(ours, "cls", None) is cls:
                nested = Differences(ours, Flattened(theirs["set"]))
                yield from ((f"{key}.{inner}", what) for inner, what in nested)
            elif ours is not None or IsField(params, key):
                yield key, f"is {ours!r}, but {theirs['$params']} in Lingvo"


def IsField(params, key):
    group, _, name = key.rpartition(".")
    return name in (params.Get(group) if group else params)


@pytest.fixture(scope="module")
def recorded(shared):
    return json.loads((shared / "conformance" / "params_defaults.json").read_text())


def test_fields_and_defaults_are_lingvos(recorded):
    classes = {name: cls for name in recorded if (cls := Ours(name))}
    assert "core.layers.FCLayer" in classes
    found = {
        f"{name}.{key}": what
        for name, cls in classes.items()
        for key, what in Differences(cls.Params(), Theirs(recorded, name))
    }
    explained = {pattern: fnmatch.filter(found, pattern) for pattern in DIFFERENT_ON_PURPOSE}
    unexplained = sorted(set(found).difference(*explained.values()))
    assert not unexplained, "\n".join(f"{key} {found[key]}" for key in unexplained)
    assert all(explained.values()), "Some of DIFFERENT_ON_PURPOSE no longer differ."


def test_a_changed_default_and_a_missing_field_are_noticed():
    params = Ours("core.layers.DropoutLayer").Params()
    fields = {"keep_prob": 0.5, "rate": 0, "dtype": {"$dtype": "float32"}, "vn.start_step": 1}
    assert list(dict(Differences(params, fields))) == ["keep_prob", "rate", "vn.start_step"]
