"""Asking for a part of Lingvo that lingo leaves out says so, and names what to use."""

import fnmatch
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

from lingo.core import layers, left_out, py_utils

ROOT = Path(__file__).parents[3]


def test_a_module_explains_itself_in_each_form_of_import():
    with pytest.raises(ImportError, match=r"core\.program is a part of Lingvo.* lingo\.Train"):
        from lingo.core import program  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match=r"leaves out.*quantisation"):
        import lingo.core.quant_utils  # noqa: F401
    with pytest.raises(ImportError, match=r"leaves out.*translation\.md"):
        from lingo.tasks.punctuator import model  # noqa: F401


def test_a_name_explains_itself_and_a_slip_gets_a_suggestion():
    with pytest.raises(AttributeError, match=r"py_utils\.WhileLoop is a part .*tf\.while_loop"):
        _ = py_utils.WhileLoop
    with pytest.raises(AttributeError, match=r"no attribute 'FCLayr'.*FCLayer"):
        _ = layers.FCLayr


def test_each_listed_name_is_explained_where_a_user_would_ask():
    messages = []
    for path in left_out.Names():
        parent, _, name = f"lingo.{path}".rpartition(".")
        try:
            if re.fullmatch(r"lingo(\.core|\.tasks(\.\w+(\.waymo)?)?)?", parent):
                importlib.import_module(f"{parent}.{name}")
            else:
                getattr(importlib.import_module(parent), name)
        except (AttributeError, ImportError) as error:
            messages.append(str(error))
    assert len(messages) > 500  # A name that lingo has gained since stays listed, to no effect.
    assert not [text for text in messages if "a part of Lingvo that lingo leaves out" not in text]


def test_all_advice_is_used_and_names_what_exists():
    for patterns, text in left_out.Advice().items():
        assert any(fnmatch.filter(left_out.Names(), one) for one in patterns.split()), patterns
        for name in re.findall(r"lingo(?:\.\w+)+", text):
            pkgutil.resolve_name(name)
        for page in re.findall(r"docs/[\w-]+\.md", text):
            assert (ROOT / page).exists()
