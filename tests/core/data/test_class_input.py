"""A rare class is trained on often enough, is held out, and counts for the best checkpoint."""

import collections

import pytest
import tensorflow as tf

from lingo.core import base_model, catalogue, readers
from lingo.core.model.models import SingleTaskModel


class Texts(catalogue.ClassInput):
    @classmethod
    def List(cls, listing):
        for origin, row in listing.Rows([readers.Column("text"), readers.Column("label")]):
            yield origin, catalogue.Example(text=row.cells["text"], label=row.cells["label"])

    def Spec(self):
        return {"text": tf.TensorSpec([], tf.string)}

    def Load(self, example, number, once):
        return {"text": example.text}


def _Params(folder, counts, **params):
    rows = [f"{label}{n},{label}" for label, count in counts.items() for n in range(count)]
    (folder / "train.csv").write_text("\n".join(["text,label", *rows]))
    p = Texts.Params(data_dir=str(folder), class_names=list(counts), random_seed=1, dev_share=0)
    return p.Set(**params)


def _Read(p, count, position=0, once=False):
    batches = p.Instantiate().Stream(position, once).take(count).as_numpy_iterator()
    return [text.decode() for _, batch in batches for text in batch.text]


def test_a_pass_repeats_the_rare_class_and_resumes_exactly(tmp_path):
    p = _Params(tmp_path, {"a": 70, "b": 30, "c": 2}, batch_size=16)
    texts = _Read(p, 16)
    for one_pass in texts[:128], texts[128:]:
        counts = collections.Counter(one_pass)
        assert len(counts) == 102
        assert {text: n for text, n in counts.items() if n > 1} == {"c0": 14, "c1": 14}
    assert _Read(p.Copy().Set(batch_size=5), 10, position=100) == texts[100:150]
    assert len(_Read(p, 16, once=True)) == 102


def test_classes_of_like_sizes_are_read_as_they_are(tmp_path):
    p = _Params(tmp_path, {"a": 40, "b": 9})
    assert _Read(p, 4) == _Read(p.Copy().Set(rare_class_share=0), 4)


@pytest.mark.parametrize("seed", range(8))
def test_a_class_that_can_spare_an_example_is_held_out(tmp_path, seed):
    counts = {"a": 100, "b": 12, "c": 5, "d": 1}
    sets = Texts.Catalogue(_Params(tmp_path, counts, dev_share=0.02, split_seed=seed))
    assert {example.label for example in sets.Set("dev")} == {"a", "b", "c"}
    assert {example.label for example in sets.Set("train")} == set(counts)
    assert len(sets.Set("dev")) < 12


@pytest.mark.parametrize(
    ("rare", "dev_share", "metric"), [(6, 0.1, "macro_f1"), (6, 0, None), (50, 0.1, None)]
)
def test_the_best_checkpoint_heeds_a_rare_class(tmp_path, rare, dev_share, metric):
    p = SingleTaskModel.Params(base_model.BaseTask.Params(name="task"))
    p.input = _Params(tmp_path, {"10": 70, "9": rare}, dev_share=dev_share)
    proposed = dict(Texts.ProposeClasses(p))
    assert proposed["input.class_names"] == ["9", "10"]
    assert proposed.get("task.train.early_stop.metric_history.metric") == metric
