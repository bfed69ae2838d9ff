import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lingo.core.json_text import ToJson


def test_it_is_strict():
    value = {"a": np.array([1.5, np.nan]), "b": (b"x\xff", np.int64(2), float("inf"))}
    assert json.loads(ToJson(value)) == {"a": [1.5, None], "b": ["x\ufffd", 2, None]}


def test_text_in_any_script_stands_as_itself():
    assert ToJson({"żółw": "你好 🐢".encode()}) == '{"żółw": "你好 🐢"}'


@given(st.text(st.characters() | st.sampled_from("\x85\x9b\u2028\u2029\udcff")))
def test_any_text_is_one_line_of_utf_8_that_reads_back(text):
    (line,) = ToJson(text).encode().decode().splitlines()
    assert json.loads(line) == json.loads(json.dumps(text))
