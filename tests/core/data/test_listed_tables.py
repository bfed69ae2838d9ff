"""The guide's input for regression, whose examples are CSV files that another table lists."""

import json

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import catalogue, readers
from lingo.errors import DataError
from tests.docs import pages


@pytest.fixture(scope="module")
def sensors():
    names = {"json": json, "np": np, "tf": tf, "catalogue": catalogue, "readers": readers}
    names |= {"DataError": DataError, "__name__": __name__}
    exec(pages.Block("catalogue.md", "class Sensors"), names)
    return names["Sensors"]


def Write(folder, table, numbers, header="file,speed,load"):
    """Recording n has n + 1 rows of n, and the targets n and -n."""
    (folder / "recordings").mkdir(exist_ok=True)
    for n in numbers:
        (folder / f"recordings/{n}.csv").write_text("x,y,z\n" + f"{n},{n},{n}\n" * (n + 1))
    rows = [f"recordings/{n}.csv,{n},{-n}" for n in numbers]
    (folder / table).write_text("\n".join([header, *rows]))


def FirstBatch(cls, folder):
    generator = cls.Params(data_dir=str(folder), dev_share=0).Instantiate()
    return next(generator.Stream(0, once=True).as_numpy_iterator())[1]


def test_the_numbered_parts_of_a_list_are_all_read(sensors, tmp_path):
    Write(tmp_path, "labels.csv", [0, 1])
    Write(tmp_path, "labels2.csv", [2])
    batch = FirstBatch(sensors, tmp_path)
    order = np.argsort(batch.lengths)
    assert batch.target[order].tolist() == [[0, 0], [1, -1], [2, -2]]
    assert batch.signal[order, :, 0].tolist() == [[0, 0, 0], [1, 1, 0], [2, 2, 2]]


def test_a_part_with_a_misspelt_column_is_not_passed_over(sensors, tmp_path):
    Write(tmp_path, "labels.csv", [0, 1, 2])
    Write(tmp_path, "labels2.csv", [3], header="file,sped,load")
    with pytest.raises(DataError, match=r"labels2\.csv, line 1: no column is named speed"):
        FirstBatch(sensors, tmp_path)


def test_recordings_are_not_read_as_lists_and_their_faults_come_together(sensors, tmp_path):
    Write(tmp_path, "labels.csv", [0, 1, 2])
    (tmp_path / "recordings/0.csv").write_bytes(b"x,y,z\n\xe9,1,1\n")
    (tmp_path / "recordings/2.csv").write_text("x,y,z\n1,nan,1\n")
    with pytest.raises(DataError, match=r"(?s)2 faults.*0\.csv.*2\.csv"):
        FirstBatch(sensors, tmp_path)


def test_a_list_that_names_few_of_the_recordings_is_refused(sensors, tmp_path):
    Write(tmp_path, "labels.csv", range(7))
    Write(tmp_path, "labels.csv", range(3))
    with pytest.raises(DataError, match=r"Most of the data.* 4 file.* 3 in use"):
        FirstBatch(sensors, tmp_path)


@pytest.mark.parametrize("method", ["Inspect", "Load"])
def test_a_fault_that_names_no_file_is_given_its_name(sensors, tmp_path, method):
    def Refuse(*_):
        raise DataError("it is too short.")

    Write(tmp_path, "labels.csv", [1])
    with pytest.raises(DataError, match=r"line 2: \S+/1\.csv: it is too short"):
        FirstBatch(type("Strict", (sensors,), {method: Refuse, "__module__": __name__}), tmp_path)
