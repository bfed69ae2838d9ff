"""Scores for each class, the confusion matrix, and the worst mistakes."""

import numpy as np
import pytest

from lingo.core import classification
from lingo.core.model.classification import ConfusionMetric


def test_scores_worked_out_by_hand():
    metric = ConfusionMetric(["cat", "big, dog", "eel", "unseen"])
    metric.Update([0, 0, 0], [0, 0, 1])
    metric.Update([1, 2], [1, 1])
    reports = metric.Reports()
    assert metric.value == pytest.approx((0.8 + 0.5 + 0) / 3)
    assert reports["classes.csv"].splitlines() == [
        "class,precision,recall,f1,examples",
        "cat,1.0000,0.6667,0.8000,3",
        '"big, dog",0.3333,1.0000,0.5000,1',
        "eel,,0.0000,0.0000,1",
        "unseen,,,,0",
    ]
    assert reports["confusion.csv"].splitlines()[1:3] == ["cat,cat,2", 'cat,"big, dog",1']


def _Centre(picture, channel):
    """The row and column in the middle of what is strongly red (0) or blue (2)."""
    return np.argwhere(picture[..., channel].astype(int) - picture[..., 2 - channel] > 99).mean(0)


def test_a_mistake_is_drawn_in_the_row_of_its_truth():
    metric = ConfusionMetric(["a", "猫" * 100])
    metric.Update([0, 1], [1, 1])
    picture = metric.Reports()["confusion"]
    assert _Centre(picture, 2) - _Centre(picture, 0) == pytest.approx([32, 0], abs=1)


def test_of_many_classes_the_confused_ones_are_drawn():
    metric = ConfusionMetric([str(index) for index in range(5000)])
    metric.Update(range(5000), [*range(4999), 4000])
    picture = metric.Reports()["confusion"]
    assert max(picture.shape) < 1500
    assert _Centre(picture, 0)[0] > picture.shape[0] - 50


def test_class_names_stay_text_in_a_spreadsheet():
    metric = ConfusionMetric(["=SUM(A1)", "a\rb"])
    metric.Update([0], [1])
    reports = metric.Reports()
    assert reports["confusion.csv"] == 'truth,prediction,examples\n\'=SUM(A1),"a\rb",1\n'
    assert reports["classes.csv"].split("\n")[1].startswith("'=SUM(A1),")


def test_each_prediction_has_its_loss_and_the_worst_texts_are_listed():
    metrics = classification.CreateMetrics(["猫", "a|b"])
    logits = np.log([[0.9, 0.1], [0.25, 0.75], [0.99, 0.01], [0.1, 0.9]]) + 5
    keys, texts = ["k0", "k1", "k2", "padding"], ["right", "не то\n*", b"<worst>", ""]
    rows = classification.Score(metrics, keys, [0, 0, 1, 0], logits, texts, np.array([1, 1, 1, 0]))
    assert [key for key, _ in rows] == keys[:3]
    expected = {"label": "a|b", "probability": 0.75, "truth": "猫", "loss": np.log(4)}
    assert rows[1][1] == pytest.approx(expected)
    assert (metrics["accuracy"].value, metrics["macro_f1"].value) == pytest.approx((1 / 3, 0.25))
    reports = metrics["macro_f1"].Reports()
    assert "| 0 | 猫 | 0.5000 | 0.5000 | 0.5000 | 2 |" in reports["summary.md"]
    assert reports["summary.md"].splitlines()[-2:] == [
        r"| 1 | 4.61 | a\|b | 猫 | k2 | &lt;worst> |",
        r"| 2 | 1.39 | 猫 | a\|b | k1 | не то \* |",
    ]
    assert "mistakes" not in reports


def test_the_sheet_shows_the_worst_pictures_first():
    metrics = classification.CreateMetrics(range(2))
    for level in np.random.default_rng(0).permutation(100) + 1:  # The brighter, the more wrong.
        picture = np.full([1, 5, 5, 1], level)
        classification.Score(metrics, [level], [0], np.array([[0.0, level]]), picture)
    sheet = metrics["macro_f1"].Reports()["mistakes"]
    tiles = sheet[100 :: sheet.shape[0] // 4, 100 :: sheet.shape[1] // 6, 0]
    assert tiles.ravel().tolist() == list(range(100, 76, -1))
