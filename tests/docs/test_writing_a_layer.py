"""The Python blocks of docs/writing-a-layer.md run as one file of tests, and pass."""

import io
import re
import runpy
import unittest
from pathlib import Path

from lingo.core import layer_contract

PAGE = (Path(__file__).parents[2] / "docs" / "writing-a-layer.md").read_text(encoding="utf-8")


def test_the_pages_tests_pass(tmp_path, monkeypatch):
    monkeypatch.delenv("LINGO_UPDATE_GOLDENS", raising=False)
    path = tmp_path / "running_mean_test.py"
    path.write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGE)), encoding="utf-8")
    names = runpy.run_path(str(path), run_name=path.stem)
    names["test_shapes"]()
    names["test_contract"]()
    suite = unittest.defaultTestLoader.loadTestsFromTestCase(names["RunningMeanTest"])
    log = io.StringIO()
    result = unittest.TextTestRunner(log).run(suite)
    assert result.testsRun >= 3
    assert result.wasSuccessful(), log.getvalue()


def test_the_page_lists_the_clauses():
    for name, promise in layer_contract.CLAUSES.items():
        assert f"| `{name}` | {promise} |" in PAGE
