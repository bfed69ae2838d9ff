import pytest

from lingo.errors import DataError
from lingo.tasks.asr.input_generator import SpeechInput
from tests.tasks import catalogues
from tests.tasks.asr import made_up


def Checked(location, layout="table", dev_share=0.0):
    sets = catalogues.Sets(SpeechInput, location, layout=layout, dev_share=dev_share)
    return {split: {x.name: x.label for x in found} for split, found in sets.items()}


def Faults(location, layout="table"):
    with pytest.raises(DataError) as caught:
        Checked(location, layout)
    return str(caught.value).replace(f"{location}/", "")


def test_digits_have_the_official_split(tmp_path):
    made_up.WriteDigits(tmp_path)
    (tmp_path / "recordings" / "._3_tones_5.wav").write_text("a Mac's")
    sets = Checked(tmp_path, "fsdd")
    assert sets["test"] == {f"{n}_tones_4": word for n, word in enumerate(made_up.DIGITS)}
    assert sets["train"] == {f"{n}_tones_5": word for n, word in enumerate(made_up.DIGITS)}
    assert Checked(tmp_path / "recordings", "fsdd") == sets
    made_up.Save(tmp_path / "recordings" / "hello.wav", made_up.Speak("hello"))
    assert "hello.wav: it has no transcript" in Faults(tmp_path, "fsdd")


def test_librispeech(tmp_path):
    sets = Checked(made_up.WriteLibriSpeech(tmp_path), "librispeech")
    assert list(sets["train"]) == ["1-7-0000", "1-7-0001", "2-7-0000", "2-7-0001"]
    assert sets["testother"] == {"3-7-0000": "a cab", "3-7-0001": "be bad"}
    chapter = tmp_path / "LibriSpeech/test-other/3/7"
    (chapter / "3-7-0000.flac").rename(chapter / "3-7-0009.flac")
    (chapter / "3-7-0001.flac").write_bytes((chapter / "3-7-0001.flac").read_bytes()[:-50])
    faults = Faults(tmp_path / "LibriSpeech", "librispeech")
    assert "3-7.trans.txt, line 1: there is no recording 3-7-0000.flac" in faults
    assert "3-7-0009.flac: it has no transcript" in faults
    assert "3-7-0001.flac: it is damaged or truncated" in faults


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv", 'path,text\r\na.wav,"Yes,  sir"\r\nb.flac,no'),
        ("train.tsv", "\ufeffclient_id\tpath\tsentence\n1\ta.wav\tYes, sir\n\n2\tb.flac\tno\n"),
        ("all.csv", "My corpus\nTranscript;File name\nYes, sir;a.wav\nno;b.flac\n"),
        ("a.jsonl", '{"audio":"a.wav","text":"Yes, sir"}\n{"audio":"b.flac","text":"no"}\n'),
        ("train.tsv", "a.wav\tYes, sir\nb.flac\tno\n"),
        ("transcripts.tsv", "\na\tYes, sir\r\nb\tno"),
        ("transcripts.tsv", "id\ttext\na\tYes, sir\nb\tno\n"),
    ],
)
def test_tables(tmp_path, name, content):
    for file in ("a.wav", "b.flac"):
        made_up.Save(tmp_path / file, made_up.Speak("yes"))
    (tmp_path / name).write_text(content)
    assert list(Checked(tmp_path)["train"].values()) == ["Yes, sir", "no"]
    assert Checked(tmp_path / name) == Checked(tmp_path)


def test_all_the_faults_of_tables_are_named_at_once(tmp_path):
    made_up.Write(tmp_path)
    (tmp_path / "test/1.wav").write_bytes(b"")
    (tmp_path / "train/2.wav").rename(tmp_path / "train/lost.wav")
    table = tmp_path / "train.csv"
    table.write_text(table.read_text().replace("dab", ""))
    assert [line.strip().split(". ")[0] for line in Faults(tmp_path).splitlines()] == [
        "The data has 4 faults",
        "train.csv, line 4: there is no file 'train/2.wav'",
        "train.csv, line 6: train/4.wav has no transcript.",
        "train/lost.wav: it has no transcript",
        "test.csv, line 3: test/1.wav: it is empty.",
    ]


def test_a_selection_is_read_only_from_a_table_that_is_named_itself(tmp_path):
    made_up.Write(tmp_path)
    (tmp_path / "test.csv").unlink()
    (tmp_path / "train.csv").write_text("path,text,split\ntest/0.wav,a,train\ntest/1.wav,b,val\n")
    assert "Most of the data" in Faults(tmp_path)
    assert Checked(tmp_path / "train.csv") == {
        "train": {"test/0.wav": "a"},
        "dev": {"test/1.wav": "b"},
    }


def test_holding_out(tmp_path):
    for count in (60, 20):
        (tmp_path / "t.csv").write_text("path,text\n" + "".join(f"{n},a\n" for n in range(count)))
        for n in range(count):
            made_up.Save(tmp_path / f"{n}.wav", [n / 100])
        sets = Checked(tmp_path / "t.csv", dev_share=0.2)
        assert sorted(int(name) for found in sets.values() for name in found) == [*range(count)]
        assert (5 < len(sets.get("dev", [])) < 20) == (count == 60)
    summary = (
        SpeechInput.Params(data_dir=str(tmp_path / "t.csv"), dev_share=0.2).Instantiate().Summary()
    )
    assert "too few different utterances" in summary


@pytest.mark.parametrize(
    ("layout", "cure"),
    [("table", "train.csv"), ("fsdd", "recordings/"), ("librispeech", "train-clean-100")],
)
def test_the_wrong_folder(tmp_path, layout, cure):
    assert "does not exist" in Faults(tmp_path / "gone", layout)
    with pytest.raises(DataError, match=cure):
        Checked(tmp_path, layout)
