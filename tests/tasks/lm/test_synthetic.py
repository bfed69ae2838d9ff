"""The counting task, and the registered UniTransformers."""

import itertools

import numpy as np
import pytest

from lingo import model_registry
from lingo.core.devices import memory
from lingo.core.model.gshard import options
from lingo.errors import UserError
from lingo.tasks.lm import synthetic


def Params(name):
    return model_registry.GetParams(f"lm.synthetic_packed_input.{name}", "Train")


def test_segments_count_and_any_position_can_be_entered():
    source = synthetic.CountingInput.Params(batch_size=8, seq_len=32, vocab_size=12).Instantiate()
    batches = list(source.Stream(0, once=True).as_numpy_iterator())
    position, batch = next(source.Stream(3, once=False).as_numpy_iterator())
    np.testing.assert_equal((position, batch), batches[3])
    tgt = batch["tgt"]
    assert tgt["segment_ids"].min() == 0 and tgt["segment_ids"].max() > 1
    for row, segment in itertools.product(range(8), range(1, tgt["segment_ids"].max() + 1)):
        own = {name: x[row][tgt["segment_ids"][row] == segment] for name, x in tgt.items()}
        assert own["segment_pos"].tolist() == list(range(len(own["ids"])))
        assert own["ids"].tolist() == [0, *own["labels"]][:-1]
        assert set(np.diff(own["ids"][1:]) % 10) in (set(), {1}, {2}, {3}, {4})


@pytest.mark.parametrize(
    ("name", "billions"),
    [("DenseLm8B2x2", 9), ("DenseLm128B8x8", 138), ("DenseLm175B32x32", 174), ("MoELm64E", 143)],
)
def test_large_models_are_refused_before_they_allocate(name, billions, monkeypatch):
    monkeypatch.setattr(memory, "Total", lambda: 16 * 10**9)
    p = Params(name)
    assert round(options.CountMatrixWeights(p.task) / 1e9) == billions
    with pytest.raises(UserError, match="but this machine has 16 GB"):
        p.Instantiate()


def test_prompts_are_ids(tmp_path):
    handler = Params("MoELmTiny").Instantiate().GetTask().CreatePredictHandler()
    path = tmp_path / "prompts.txt"
    path.write_text("3 5 7\r\n\r\n4", "utf-16")
    handler.encoding = "utf-16"
    assert [ids for _, ids in handler.Read(path)] == [[3, 5, 7], [4]]
    (table := tmp_path / "prompts.csv").write_text("id,prompt\n1,3 5\n", "utf-16")
    assert handler.Accepts(table) and [ids for _, ids in handler.Read(table)] == [[3, 5]]
    for prompt, message in (("3 32", "'32' is not an id"), ("3 " * 32, "the limit is 31")):
        with pytest.raises(UserError, match=message):
            handler.ReadPrompt(prompt)
