"""Labels that are several classes or a number: how they are read, learnt and scored."""

import csv

import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import lingo
from lingo.core import base_model_params, catalogue, classifier, layers, readers
from lingo.errors import DataError

POINTS = np.random.default_rng(0).normal(size=(80, 2)).round(3)


class Points(catalogue.LabelInput):
    @classmethod
    def List(cls, listing):
        columns = [readers.Column("text"), *cls.LabelColumns(listing.params)]
        for origin, row in listing.Rows(columns):
            label = cls.LabelOfRow(row, listing.params)
            yield origin, catalogue.Example(text=row.cells["text"], label=label)

    def Spec(self):
        return {"data": tf.TensorSpec([2]), "label": self.LabelSpec()}

    def Load(self, example, number, once):
        return {"data": list(map(float, example.text.split())), "label": self.Target(example)}


class Linear(classifier.ClassifierTask):
    def __init__(self, params):
        super().__init__(params)
        fc = layers.FCLayer.Params(input_dim=2, output_dim=len(self.classes), activation="NONE")
        self.CreateChild("fc", fc)

    def ComputePredictions(self, theta, batch):
        return self.fc.FProp(theta.fc, batch.data)


class Model(base_model_params.SingleTaskModelParams):
    def Train(self):
        return Points.Params(dev_share=0.3)

    def Dev(self):
        return self.Train().Set(split="dev")

    def Task(self):
        p = Linear.Params(name="linear")
        p.train.Set(max_steps=8, learning_rate=0.2, fuse_kernels=False)
        return p

    def ProposeParams(self, p):
        yield from Points.ProposeClasses(p)


def Table(folder, labels):
    with (folder / "points.csv").open("w", newline="") as file:
        rows = [(f"{x} {y}", label) for (x, y), label in zip(POINTS, labels, strict=False)]
        csv.writer(file).writerows([("text", "label"), *rows])
    return folder / "points.csv"


def Proposed(folder, labels, **settings):
    p = Model().Model()
    p.input = Model().Train().Set(data_dir=str(Table(folder, labels)), dev_share=0.0, **settings)
    for key, value in Points.ProposeClasses(p):
        if key.removeprefix("input.") not in settings:
            p.Set(**{key: value})
    return p.input


@pytest.mark.parametrize(
    ("labels", "kind", "classes"),
    [
        (["1", "2", "10", "2"], "class", ["1", "2", "10"]),
        (["0"] * 12 + ["1", "1", "2"], "class", ["0", "1", "2"]),
        (["0.0", "1.0"], "class", ["0.0", "1.0"]),
        (["food, fresh", "food, dry", "food"], "class", ["food", "food, dry", "food, fresh"]),
        (["[draft]", "final"], "class", ["[draft]", "final"]),
        (["a|b", "a", "b", "", "c | a"], "classes", ["a", "b", "c"]),
        (['["a", "b|c"]', "[]", "['d']", "[3 7]"], "classes", ["3", "7", "a", "b|c", "d"]),
        (["[1, 0, 0, 1]", "[0.0, 1.0, 0.0, 0.0]", "[0 1 0 1]"], "classes", ["0", "1", "3"]),
        (["1", "2", "3", "1,2", "2,3", "1,2,3"], "classes", ["1", "2", "3"]),
        (["a|b", "b|a", "b|c"], "classes", ["a", "b", "c"]),
        (["a", "b", "c", "a b", "b c", "c a"], "classes", ["a", "b", "c"]),
        (["card", "credit", "credit card"], "class", ["card", "credit", "credit card"]),
        (["1", "2.5", "-3e2"], "number", ["value"]),
        ([str(n * n) for n in range(30)], "number", ["value"]),
    ],
)
def test_the_kind_of_the_labels_follows_from_them(tmp_path, labels, kind, classes):
    p = Proposed(tmp_path, labels)
    assert (p.label_kind, p.class_names) == (kind, classes)


@pytest.mark.parametrize("labels", [["-1", "0", "1"], ["-2", "-1", "0", "2"], ["+", "-"]])
def test_a_negative_class_is_no_missing_label(tmp_path, labels):
    assert set(Proposed(tmp_path, labels).class_names) == set(labels)


@pytest.mark.parametrize(
    ("labels", "fault"),
    [
        (["1.5", "2", "n/a", "4"], "line 4: its label 'n/a' is not a number"),
        (["3,5", "4", "2,25"], "'3,5' could be a number or two classes"),
        (["0,5", "1.234,5", "n/a", "2,25"], "'0,5' could be a number or two classes"),
        (["1\xa0234,5", "2,0"], "could be a number or two classes"),
        (["1,234,000", "2,500.5", "999"], "could be a number or two classes"),
        (["1", "5", "NaN", "4"] * 5, "line 4: its label 'NaN' is not a number"),
        (["4", "5", "4.0"], "'4' and '4.0', which differ only in how they are written"),
        (["spam", "ham", "Spam", "Ham"], "(?s)2 faults.*'Ham' and 'ham'.*'Spam' and 'spam'"),
        (["spam", "ham", "spam."], "differ only in how they are written"),
        (["spam", "ham", "\uff53pam"], "differ only in how they are written"),
        (["spam", "ham", "#N/A"], "'#N/A', which usually marks examples that have no label"),
        (["0", "1", "2", "-1"], "'-1', which usually marks"),
        (["neutral", "entailment", "-"], "'-', which usually marks"),
        (["1.1", "1.2"] * 10, "could be numbers or the codes of classes"),
        ([f"{n}%" for n in range(30)], "numbers with a unit"),
        (["[1, 0]", "[0, 1]"], "a flag for each of two"),
        (["[0.2, 0.8]", "[1, 0]"], "a list of fractions"),
        (["1", "5", "4"] * 5 + ["50"], "line 17: its label 50 is the total of the others"),
        ([f"{n}.5" for n in range(12)] + ["72"], "line 14: its label 72 is the total"),
        (["a", "", "b"], "line 3: its label is empty"),
    ],
)
def test_a_bad_label_is_named(tmp_path, labels, fault):
    with pytest.raises(DataError, match=fault):
        Proposed(tmp_path, labels).Instantiate().CheckAll()


def test_a_row_for_each_of_an_examples_labels_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "POINTS", POINTS.repeat(2, axis=0))
    with pytest.raises(DataError, match="occur with several labels"):
        Proposed(tmp_path, ["a", "b"] * 30)


@pytest.mark.parametrize(
    "labels",
    [[0] * 30 + [1] * 10 + list(range(2, 25)), list(range(1990, 2015)) * 3],
    ids=["ids with a long tail", "years"],
)
def test_many_whole_numbers_that_recur_are_what_the_user_says(tmp_path, labels):
    with pytest.raises(DataError, match=r"codes of classes\. Set input\.label_kind"):
        Proposed(tmp_path, labels)
    assert len(Proposed(tmp_path, labels, label_kind="class").class_names) == 25
    spread = Proposed(tmp_path, labels, label_kind="number").label_spread
    assert spread == pytest.approx(np.std(labels), rel=0.01)


def test_labels_that_are_said_to_be_several_are_cut_at_any_mark(tmp_path):
    assert Proposed(tmp_path, ["3,5", "5,7"], label_kind="classes").class_names == ["3", "5", "7"]


def test_an_example_is_repeated_as_its_rarest_class_needs(tmp_path):
    generator = Proposed(tmp_path, ["['a']"] * 19 + ["['a', 'b']"]).Instantiate()
    assert np.bincount(generator.TrainingPass()).tolist() == [1] * 19 + [8]


def test_many_rare_classes_do_not_drown_the_rest(tmp_path):
    labels = ["['a']"] * 50 + [f"['a', 'tag {number}']" for number in range(30)]
    generator = Proposed(tmp_path, labels).Instantiate()
    assert len(generator.examples) < len(generator.TrainingPass()) <= 5 * len(generator.examples)


def Trained(folder, labels):
    """The run, the indices of its dev points, and the logits for those in NumPy."""
    run = lingo.Train(Model, data_dir=Table(folder, labels), logdir=folder / "run")
    texts = [f"{x} {y}" for x, y in POINTS]
    dev = [texts.index(example.text) for example in run.task.input.catalogue.Set("dev")]
    assert len(dev) > 10
    fc = run.task.fc.theta
    return run, [texts[i] for i in dev], dev, POINTS[dev] @ fc.w.numpy() + fc.b.numpy()


def test_several_classes_are_scored_as_the_formulas_say(tmp_path):
    truth, names = POINTS > [0.3, -0.2], np.array(["right", "up"])
    run, texts, dev, logits = Trained(tmp_path, ["|".join(names[row]) for row in truth])
    truth, chosen, probs = truth[dev], logits > 0, special.expit(logits)
    right, both = (truth & chosen).sum(0), truth.sum(0) + chosen.sum(0)
    figures = run.result["decoder_dev"]
    assert figures["macro_f1"] == pytest.approx(np.mean(2 * right / both))
    assert figures["micro_f1"] == pytest.approx(2 * right.sum() / both.sum())
    assert figures["accuracy"] == pytest.approx((truth == chosen).all(1).mean())
    loss = -np.log(np.where(truth, probs, 1 - probs)).sum(1).mean()
    assert run.result["eval_dev"]["loss"] == pytest.approx(loss, rel=1e-4)
    lines = run.Predict(prompts=texts)
    assert [sorted(x["labels"]) for x in lines] == [names[row].tolist() for row in chosen]


def test_numbers_are_scored_as_the_formulas_say(tmp_path):
    truth = 1000 + 90 * POINTS[:, 0] + 10 * POINTS[:, 1] ** 2
    run, texts, dev, logits = Trained(tmp_path, truth)
    seen = np.delete(truth, dev)
    logits = float(f"{seen.mean():.6g}") + float(f"{seen.std():.3g}") * logits
    errors, figures = logits[:, 0] - truth[dev], run.result["decoder_dev"]
    assert figures["rmse"] < truth.std()  # A few steps do not take a raw output to 1,000.
    assert figures["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert figures["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    assert figures["pearson"] == pytest.approx(stats.pearsonr(logits[:, 0], truth[dev])[0], 1e-4)
    values = [line["value"] for line in run.Predict(prompts=texts)]
    assert values == pytest.approx(logits[:, 0], rel=1e-6)
