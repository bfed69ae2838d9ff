import math
import sys

import pytest

from benchmarks import agreement


def test_a_difference_is_a_share_of_the_largest_output():
    assert agreement.Difference([[1.0, -7.0]], [[1.5, -8.0]]) == 0.125
    with pytest.raises(SystemExit, match="outputs are"):
        agreement.Difference([[1.0]], [[1.0], [1.0]])


@pytest.mark.parametrize(("exported", "status"), [(1e-4, 0), (1.1e-4, 1), (math.nan, 1)])
def test_one_difference_that_is_too_large_fails_the_check(exported, status, monkeypatch):
    found = iter([{"published": 0.0, "exported": x} for x in (exported, 0.0)])
    monkeypatch.setattr(agreement, "Compare", lambda *_: next(found))
    monkeypatch.setattr(agreement, "_PEER", "")
    command = ["agreement.py", sys.executable, "a.jpg", "a.flac", "--only", "vit", "bert"]
    monkeypatch.setattr(sys, "argv", command)
    assert agreement.main() == status
