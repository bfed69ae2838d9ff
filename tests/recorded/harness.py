"""Runs a case under Lingvo or under lingo. It imports neither, so that both Pythons can load it.

A case is a function `case_<name>(case)` in cases/<family>.py, which returns a nest of tensors and
plain values:

    @Variants(plain={}, tanh={"activation": "TANH"})
    def case_fc(case, **options):
        layer = case.Build(case.core.layers.FCLayer, input_dim=3, output_dim=2, **options)
        return layer.FPropDefaultTheta(case.Floats(4, 3))

Beside that result, `Run` reports each variable's name, shape and initial value, and the gradients
of the result for the weights and for every `case.Floats`. Inputs and weights come from fixed seeds,
so only results are stored: tools/record_lingvo.py writes them to values/<family>.json.
"""

import functools
import importlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

FOLDER = Path(__file__).parent
FAMILIES = sorted(path.stem for path in (FOLDER / "cases").glob("*.py"))
_MOST_OUTPUTS = 4096


def Variants(**variants):
    """Makes several cases of one function. Each keyword names one, and holds its arguments."""

    def Decorate(function):
        function.variants = variants
        return function

    return Decorate


def Cases(family):
    """Maps the name of each case in a family to a function of a `Case`."""
    cases = {}
    for name, function in vars(importlib.import_module(f"tests.recorded.cases.{family}")).items():
        if name.startswith("case_"):
            for variant, options in getattr(function, "variants", {"": {}}).items():
                label = f"{name.removeprefix('case_')}.{variant}".rstrip(".")
                cases[label] = functools.partial(function, **options)
    return cases


class _Modules:
    """Imports a package's modules as they are asked for."""

    def __init__(self, package):
        self._package = package

    def __getattr__(self, name):
        return importlib.import_module(f"{self._package}.{name}")


def _Generator(name):
    return np.random.RandomState(zlib.crc32(name.encode()))  # Its numbers never change.


class Case:
    """What a case builds its graph with."""

    def __init__(self, package, session):
        self.core = _Modules(f"{package}.core")
        """The package's modules, as in `case.core.layers`."""
        self.differentiate = True
        """False leaves out the gradients."""
        self.classes = []
        self.variables = {}
        self.inputs = []
        self.notes = {}
        self._session = session
        self._initialized = set()
        self._random = _Generator("inputs")

    def Floats(self, *shape, dtype=tf.float32):
        """Standard normal numbers, for which the gradient is checked."""
        self.inputs.append(tf.constant(self._random.normal(size=shape), dtype))
        return self.inputs[-1]

    def Ids(self, *shape, below):
        return tf.constant(self._random.randint(below, size=shape), tf.int32)

    def Paddings(self, lengths, time, *, time_major=False):
        """`[batch, time]` or `[time, batch]`, for sequences of these lengths."""
        padded = np.arange(time) >= np.array(lengths)[:, None]
        return tf.constant(padded.T if time_major else padded, tf.float32)

    def Build(self, layer, **settings):
        """Builds a class or its params, with settings whose keys may be dotted.

        The weights are made random before anything runs, so that a bias of zero hides nothing.
        """
        params = layer.Params() if isinstance(layer, type) else layer.Copy()
        params.name = params.name or "layer"
        built = params.Set(**settings).Instantiate()
        self.classes.append(params.cls)
        for path, variable in built.vars.FlattenItems():
            self.variables.setdefault(variable.op.name, variable)
            description = f"{variable.op.name} {variable.shape.as_list()} {variable.dtype.name}"
            frozen = "" if variable.trainable else " frozen"
            self.notes[f"vars/{params.name}.{path}"] = description + frozen
        return built

    def Evaluate(self, tensors):
        """Runs tensors or ops now, for a case that takes steps."""
        known = {v.op.name: v for v in tf.compat.v1.global_variables()} | self.variables
        new = {name: v for name, v in known.items() if name not in self._initialized}
        self._initialized.update(new)
        self._session.run([variable.initializer for variable in new.values()])
        own = {name: v for name, v in new.items() if name in self.variables}
        feeds = {}
        for name, value in self._session.run(own).items():
            self.notes[f"initial/{name}"] = Digest(value)
            if own[name].dtype.is_floating:
                low, high = (-0.8, 0.8) if own[name].trainable else (0.5, 1.5)
                random = _Generator(name).uniform(low, high, np.shape(value))
                feeds[own[name].initializer.inputs[1]] = random
        self._session.run([tensor.consumers()[0] for tensor in feeds], feeds)
        return self._session.run(tensors)


def Digest(array):
    """Two numbers that stand for an array: its norm, and its length along a fixed direction."""
    flat = np.ravel(array).astype(np.float64)
    direction = _Generator("digest").normal(size=flat.shape)
    return np.array([np.linalg.norm(flat), flat @ direction / np.linalg.norm(direction)])


def _Leaves(tree, key):
    if isinstance(tree, Mapping):
        children = sorted(tree.items())
    elif isinstance(tree, list | tuple) and tree:
        children = list(enumerate(tree))
    else:
        return {key: tree}
    return {k: v for name, child in children for k, v in _Leaves(child, f"{key}/{name}").items()}


def _Gradients(case, outputs):
    """The gradients of a random projection of the outputs. One that does not exist is zero."""
    terms = []
    for key, y in outputs.items():
        if y.dtype.is_floating:
            numbers = _Generator(key).normal(size=y.shape.num_elements() or _MOST_OUTPUTS)
            projection = tf.constant(numbers, tf.float32)[: tf.size(y)]
            terms.append(tf.reduce_sum(tf.reshape(tf.cast(y, tf.float32), [-1]) * projection))
    sources = {f"gradient/input{i}": x for i, x in enumerate(case.inputs)}
    sources |= {f"gradient/{name}": v for name, v in case.variables.items() if v.trainable}
    if not (terms and sources):
        return {}
    found = tf.gradients(terms, list(sources.values()), unconnected_gradients="zero")
    return dict(zip(sources, map(tf.convert_to_tensor, found), strict=True))


def Run(package, function):
    """Runs a case in a new graph. Returns `{key: array or plain value}` and the classes built."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.set_random_seed(1234)
        tf.no_op()  # A session refuses an empty graph.
        case = Case(package, session)
        results = _Leaves(function(case), "out")
        tensors = {key: value for key, value in results.items() if tf.is_tensor(value)}
        gradients = _Gradients(case, tensors) if case.differentiate else {}
        values, gradients = case.Evaluate([tensors, gradients])
        values |= {key: Digest(gradient) for key, gradient in gradients.items()}
    return case.notes | results | values, case.classes


def AsJson(value):
    """A value of `Run`, or a param's default, as it is stored."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        is_float = array.dtype.kind == "f" or array.dtype.name == "bfloat16"
        flat = array.ravel().tolist()
        flat = [float(f"{x:.7g}") if is_float else AsJson(x) for x in flat]
        return {"dtype": array.dtype.name, "shape": list(array.shape), "values": flat}
    if isinstance(value, list | tuple):
        return [AsJson(item) for item in value]
    if isinstance(value, Mapping):
        return {key: AsJson(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, tf.DType):
        return value.name
    if hasattr(value, "IterParams") and "cls" in dir(value):
        return value.cls.__name__
    if hasattr(value, "IterParams") and "method" in value and "scale" in value:
        return [value.method, AsJson(value.scale)]
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__


def AsText(stored):
    """JSON with a line for each key."""
    lines = [
        f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}"
        for key, value in sorted(stored.items())
    ]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _Difference(ours, theirs):
    """How two stored values differ by more than rounding, or None."""
    if all(isinstance(x, dict) and "values" in x for x in (ours, theirs)):
        kinds = [f"{x['dtype']}{x['shape']}" for x in (ours, theirs)]
        if kinds[0] != kinds[1]:
            return f"is {kinds[0]}, but {kinds[1]} in Lingvo"
        is_float, ours, theirs = "float" in ours["dtype"], ours["values"], theirs["values"]
    else:
        is_float = isinstance(ours, float) and isinstance(theirs, float)
    if is_float:
        largest = np.max(np.abs(theirs), initial=0, where=np.abs(theirs) < 1e30)
        same = np.allclose(ours, theirs, rtol=1e-4, atol=2e-5 * max(largest, 1), equal_nan=True)
    else:
        same = ours == theirs
    return None if same else f"is {ours!r:.300}, but {theirs!r:.300} in Lingvo"


def Differences(ours, theirs):
    """A line for each key at which lingo's results differ from Lingvo's stored ones."""
    lines = [f"{key} is only in lingo" for key in ours if key not in theirs]
    lines += [f"{key} is only in Lingvo" for key in theirs if key not in ours]
    found = {key: _Difference(AsJson(ours[key]), theirs[key]) for key in ours.keys() & theirs}
    return lines + [f"{key} {what}" for key, what in sorted(found.items()) if what]
