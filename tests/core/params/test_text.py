"""Whole trees of Params to text and back, and overrides."""

import contextlib
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import settings as profile
from hypothesis import strategies as st

from lingo import model_registry
from lingo.core import builder_layers, layers, optimizer
from lingo.core.params import InstantiableParams, Params, ParamsError, settings, symbols, text
from lingo.core.params.nested_map import NestedMap
from lingo.core.params.settings import OverrideUsage


class Node:
    class Params(InstantiableParams):
        label: str = ""
        dtype: tf.DType | None = None
        sub: list[InstantiableParams] = []
        pairs: list[tuple[str, InstantiableParams]] = []
        table: dict[str, InstantiableParams] = {}
        child: InstantiableParams | None = None


class LingvoNode(Node):
    @classmethod
    def Params(cls):
        p = super().Params()
        p.Define("anything", "text", "")
        return p


WORDS = st.text(max_size=4) | st.text("'\"\\#;:[]. \n\u2018a0", max_size=4)
LEAVES = st.sampled_from([None, True, 1, 2.0, "1", [[1], ()], tf.int32, Node, tf.nn.relu])


def Nodes(inner):
    few = st.lists(inner, max_size=2)
    pairs = st.lists(st.tuples(WORDS | st.sampled_from("ab1"), inner), max_size=2)
    table = st.dictionaries(WORDS, inner, max_size=2)
    typed = st.builds(Node.Params, sub=few, pairs=pairs, table=table, child=st.none() | inner)
    return typed | (LEAVES | inner | few | pairs | table).map(
        lambda value: LingvoNode.Params().Set(anything=value)
    )


TREES = st.recursive(
    st.builds(Node.Params, label=WORDS, dtype=st.sampled_from([None, tf.bfloat16])),
    Nodes,
    max_leaves=4,
)


@given(TREES, TREES)
@example(*(LingvoNode.Params().Set(anything=value) for value in ([Node.Params()], {})))
@profile(max_examples=200)
def test_text_turns_any_tree_into_the_one_that_wrote_it(written, other):
    loaded = Node.Params(child=other.Copy()).FromText(Node.Params(child=written).ToText()).child
    assert loaded == written
    assert loaded.ToText() == written.ToText()
    assert text.Build(settings.Split(written.ToText())) == written


def Defined(**values):
    p = Params()
    for name, value in values.items():
        p.Define(name, value, "")
    return p


def test_the_text_is_lingvos():
    x = Defined(x=1)
    p = Defined(a=np.array([1, 2]), d={"a": x}, m=NestedMap(a=1), n=[("u", x)], t=(x,), z=None)
    assert p.ToText() == (
        "a : [1, 2]\nd['a'].x : 1\nm : {'a': 1}\nn[u].x : 1\nt[0].x : 1\nz : NoneType\n"
    )


def Overridden(p, overrides):
    for setting in settings.Split(overrides, "--flag"):
        text.Override(p, setting)
    return p


@pytest.mark.parametrize("apply", [Params.FromText, Overridden])
def test_a_few_lines_change_only_what_they_name(apply):
    p = Defined(sub=[Node.Params(label="a"), Node.Params()], sizes=[1, 2], name="x", on=True)
    apply(p, "sub[1].cls : type/lingo.core.layers/FCLayer; sizes[1] : 3; name : 7")
    assert (p.sub[0].label, p.sub[1].cls, p.sizes, p.name) == ("a", layers.FCLayer, [1, 3], "7")


def test_an_override_keeps_the_kind_of_container():
    p = Defined(by_id={1: Node.Params()}, m=NestedMap(a=1), n=NestedMap(), w=np.zeros(1))
    Overridden(p, "by_id[1].label:x; m[a]:2; n:{b: 3}; w:[1.5, 2]")
    assert (p.by_id[1].label, p.m.a, p.n.b, p.w.tolist()) == ("x", 2, 3, [1.5, 2])


def LeNet():
    return model_registry.GetParams("image.mnist.LeNet5", "Train")


def test_overrides_of_a_model():
    p = Overridden(
        LeNet(),
        "train.max_steps=5; task.input.batch_size=3; task.filter_shapes[0][3]=8\n"
        "task.train.optimizer=momentum; train.optimizer.alpha=.5; task.qdomain.default=None",
    )
    assert (p.task.train.max_steps, p.input.batch_size, p.task.input) == (5, 3, None)
    assert p.task.filter_shapes == [(5, 5, 1, 8), (5, 5, 20, 50)]
    assert p.task.train.optimizer == optimizer.Momentum.Params(alpha=0.5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learning_rate:1", r"no such param\. Did you mean task\.train\.learning_rate"),
        ("train.max_steps:many", "task.train.max_steps: expected a whole number >= 0, not 'many'"),
        ("train.optimizer:Adma", "Did you mean Adam"),
        ("train.optimizer.cls:type/lingo.core.layers/FCLayer", "optimizer must be a Base.Params"),
        ("train.max_steps.x:1", "it is 1400, which has no params inside"),
        ("task.encoder.name:x", "it is NoneType, which has no params inside"),
        ("task.cls.name:x", "it is a class"),
        ("task.name.cls:NoneType", "expected the name of one class"),
        ("task.filter_shapes[2]:1,1,1,1", r"no such item\. There are \[0\], \[1\]"),
        ("task.add_name_to_theta:True", "Lingvo option that lingo does not support"),
        ("cls:type/lingo.core.layers/FCLayer", "for another class"),
    ],
)
def test_a_bad_override_says_where_and_why(override, message):
    with pytest.raises(ParamsError, match=f"^--flag: .*{message}"):
        Overridden(LeNet(), override)


PARTS = [".sub", ".pairs", ".table", ".child", ".cls", ".anything", "[0]", "[1]", "[a]", "['a']"]
TEXTS = ["1", "NoneType", "[]", "{}", "x", "type/lingo.core.layers/FCLayer", symbols.Name(Node)]
LINES = st.builds(
    lambda parts, value: f"child{''.join(parts)}:{value}",
    st.lists(st.sampled_from(PARTS), max_size=4),
    st.sampled_from(TEXTS),
)


@given(TREES, st.lists(LINES, max_size=3), st.booleans())
@profile(max_examples=200)
def test_any_keys_are_applied_or_refused(tree, lines, is_whole):
    lines = [f"cls:{symbols.Name(Node)}"] * is_whole + lines
    for apply in (Params.FromText, Overridden):
        with contextlib.suppress(ParamsError):
            apply(Node.Params(child=tree.Copy()), "\n".join(lines)).ToText()


def test_usage_tells_whether_the_model_used_an_override():
    p, used, computed = LeNet(), OverrideUsage(), OverrideUsage()
    text.Override(p, settings.Setting("task.fc_tpl.activation", "tanh"), used)
    text.Override(p, settings.Setting("task.fc_tpl.input_dim", "7"), computed)
    p.Instantiate()
    assert (used.used, computed.used) == (True, False)


def test_a_lambda_survives_its_own_text():
    p = builder_layers.MapLayer.Params(fn=lambda x: x)
    assert p.Copy().FromText(p.ToText()).fn is p.fn
    with pytest.raises(ParamsError, match="<lambda>"):
        builder_layers.MapLayer.Params().FromText(p.ToText())


@pytest.mark.parametrize(
    "symbol", [layers.FCLayer, optimizer.Adam, Node, tf.nn.relu, tf.nn.silu, tf.tanh, tf.reduce_max]
)
def test_a_symbol_survives_its_name(symbol):
    assert symbols.Resolve(symbols.Name(symbol)) is symbol


def test_a_class_goes_by_its_public_name():
    assert symbols.Name(layers.FCLayer) == "type/lingo.core.layers/FCLayer"
    assert symbols.Resolve("type/lingvo.core.optimizer/Adam") is optimizer.Adam


@pytest.mark.parametrize(
    "name",
    [
        "os/system",
        "builtins/eval",
        "stranger/Run",
        "lingo.trainer/main",
        "lingo.core.nothing/X",
        "lingo.core.params.symbols/importlib.import_module",
        "lingo.core.params.symbols/TrustModule",
        "lingo.core.data.download/Path",
        "lingo.tasks.image.mnist_files/Fetch",
        "lingo.core.layers/FCLayer.__init__.__globals__",
        f"{__name__}/sys.exit",
        f"{__name__}/np.polynomial.Chebyshev",
        f"{__name__}/tf.keras.Model",
        "tensorflow.python.ops.gen_io_ops/write_file",
    ],
)
def test_text_neither_imports_nor_reaches_foreign_code(name, tmp_path, monkeypatch):
    (tmp_path / "stranger.py").write_text("def Run(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ParamsError):
        symbols.Resolve("type/lingo.tasks.image.mnist_files/Nothing")  # Imports what it needs.
    before = set(sys.modules)
    with pytest.raises(ParamsError, match="type/"):
        builder_layers.MapLayer.Params().FromText(f"fn : type/{name}")
    assert not {module for module in set(sys.modules) - before if not module.startswith("lingo.")}


def LingvoSettings(shared, run):
    return settings.ReadFile(shared / "conformance/lingvo_runs" / run / "control/params.txt")


def test_lingvos_mnist_params_load(shared):
    lines = LingvoSettings(shared, "mnist_v2")
    p = text.Build([*lines, settings.Setting("model", "'image.mnist.LeNet5@/a/mnist.py:50'")])
    assert (p.task.extract.filter_shape, p.input.ckpt) == ((5, 5, 1, 50), "mnist/ckpt")
    assert (p.task.params_init.seed, p.train.learning_rate) == (73234288, 0.1)
    assert p.Instantiate().Weights()[0].name == "testv2/extract/w/var"


def test_lingvos_language_model_params_load(shared):
    lines = [
        settings.Setting(line.key.removeprefix("task.lm."), line.text)
        for line in LingvoSettings(shared, "transformer_lm")
        if line.key.startswith("task.lm.")
    ]
    saved = tf.train.list_variables(str(shared / "conformance/lingvo_runs/transformer_lm/train"))
    built = text.Build(lines).Set(name="lm").Instantiate()
    assert sorted(w.variable.shape.as_list() for w in built.Weights()) == sorted(
        shape for name, shape in saved if name.endswith("/var")
    )
