"""Results replace only what lingo wrote, and what a killed writer left is cleared."""

import subprocess
import sys

import pytest

from lingo.core.serving import outputs
from lingo.core.serving.outputs import OutputWriter
from lingo.errors import UserError


def Write(text, *paths):
    OutputWriter("--output_dir").Write(dict.fromkeys(paths, lambda path: path.write_text(text)))


def test_its_own_files_are_replaced_even_after_their_folder_has_moved(tmp_path):
    Write("first", tmp_path / "out/a.txt")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    Write("second", moved / "a.txt")
    assert (moved / "a.txt").read_text() == "second"


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("own"),  # The content of another of lingo's files.
        lambda path: path.touch(),
        lambda path: path.mkdir(),
        lambda path: path.symlink_to("a.txt"),
        lambda path: path.symlink_to("missing"),
        lambda path: (Write("own", path), path.write_text("corrected")),
    ],
)
def test_nothing_is_written_if_one_path_holds_something_else(tmp_path, make):
    Write("own", tmp_path / "a.txt")
    make(tmp_path / "b.txt")
    before = {path: path.lstat().st_mtime_ns for path in tmp_path.iterdir()}
    with pytest.raises(UserError, match=r"--output_dir would overwrite .*b\.txt"):
        Write("new", tmp_path / "a.txt", tmp_path / "b.txt", tmp_path / "c.txt")
    assert {path: path.lstat().st_mtime_ns for path in tmp_path.iterdir()} == before


def test_a_manifest_that_was_cut_short_still_serves(tmp_path):
    Write("first", tmp_path / "a.txt")
    with (tmp_path / ".lingo-manifest").open("a") as manifest:
        manifest.write('\n{"name": "b.t')
    for text in ("second", "third"):
        Write(text, tmp_path / "a.txt", tmp_path / "b.txt")
    assert (tmp_path / "a.txt").read_text() == (tmp_path / "b.txt").read_text() == "third"


def test_a_killed_writers_files_are_cleared_and_a_live_ones_are_not(tmp_path):
    script = (
        "import os, pathlib, sys; from lingo.core.serving import outputs\n"
        "with outputs.Staging() as stage:\n"
        "    stage(pathlib.Path(sys.argv[1])).write_text('half'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "dead.txt"], check=True)
    (leftover,) = tmp_path.iterdir()
    with outputs.Staging() as stage:
        stage(tmp_path / "live.txt").write_text("live")
        Write("new", tmp_path / "a.txt")
        assert not leftover.exists()
    assert (tmp_path / "live.txt").read_text() == "live"
