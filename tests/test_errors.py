import pytest

from lingo.errors import Suggest

CHOICES = ["task.train.max_steps", "task.name", "task.fc.name", "input.batch_size"]


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("MAX_STEP", " Did you mean task.train.max_steps?"),
        ("task.batch_size", " Did you mean input.batch_size?"),
        ("task.fc.nmae", " Did you mean task.fc.name?"),
        ("zebra", ""),
    ],
)
def test_suggest(word, advice):
    assert Suggest(word, CHOICES) == advice
