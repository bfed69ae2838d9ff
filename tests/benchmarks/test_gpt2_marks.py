import math

import pytest

from benchmarks import gpt2

LOGITS = {"float64": 1e-9, "float32": 0.01, "largest": 100}
MET = {
    "logits": LOGITS,
    "same_text": True,
    "tokens_a_second_batch_1": {"lingo": 5, "peer": 5},
    "tokens_a_second_batch_4": {"lingo": 9, "peer": 8},
    "ms_at_50": 10,
    "ms_at_500": 19,
}


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, []),
        ({"logits": LOGITS | {"float64": 1.1e-9}}, ["logits in float64"]),
        ({"logits": LOGITS | {"float64": math.nan}}, ["logits in float64"]),
        ({"logits": LOGITS | {"float32": 0.011}}, ["logits in float32"]),
        ({"same_text": False}, ["the same greedy text"]),
        ({"tokens_a_second_batch_4": {"lingo": 7, "peer": 8}}, ["at least as fast"]),
        ({"ms_at_500": 20}, ["position 500 under twice position 50"]),
    ],
)
def test_each_mark_can_be_missed(change, missed):
    assert gpt2.Missed(MET | change) == missed
