"""GPT-2's tokenizer, and reading it from a folder."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.errors import DataError
from lingo.tasks.lm.gpt2.tokenizer import END, Gpt2Tokenizer, ReadFrom
from tests.tasks.lm.gpt2 import made_up

BITS = [*" \n\t\xa0\0's4².é日🙂", "the", "cat", "th", "'ll", END, "<|"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    file = ReadFrom(made_up.Write(tmp_path_factory.mktemp("gpt2")))
    return Gpt2Tokenizer.Params(tokenizer_json=file).Instantiate()


def test_words_are_cut_and_merged_as_gpt2_does(tokenizer):
    pieces = ["c", "at", "'s", "Ġ", "Ġthe", "Ċ", "Ċ", "t", "he", "Ġcat", "ĊĊ", END, "Ã", "©"]
    assert tokenizer.Encode(f"cat's  the\n\nthe cat\n\n{END}é") == [
        made_up.VOCAB[p] for p in pieces
    ]
    assert tokenizer.eos_id == tokenizer.sos_id == tokenizer.vocab_size - 1 == made_up.VOCAB[END]


@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(st.sampled_from(BITS), max_size=12).map("".join), min_size=60, max_size=60)
)
def test_the_graph_encodes_as_the_library_does_and_nothing_is_lost(tokenizer, texts):
    ids = [tokenizer.Encode(text) for text in texts]
    assert tokenizer.Tokenize(texts).to_list() == ids
    assert [tokenizer.Decode(row) for row in ids] == texts


SPLIT = {"model": {"vocab": {}, "merges": []}, "pre_tokenizer": {"type": "Split"}}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("merges.txt", "q z", "merges name pieces that it lacks"),
        ("merges.txt", None, "has no tokenizer.json"),
        ("vocab.json", json.dumps({END: 0}), "lacks some of the 256 bytes"),
        ("tokenizer.json", "[]", "holds no vocabulary"),
        ("tokenizer.json", json.dumps(SPLIT), "finds words by another rule"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    path = made_up.Write(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(DataError, match=message):
        ReadFrom(tmp_path)
