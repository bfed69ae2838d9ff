import json

import numpy as np
import pytest

from lingo.errors import DataError
from lingo.tasks.asr.input_generator import ReadSamples, SpeechInput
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
    table.write_text(table.read_text().replace("dab", "dab,dab"))
    assert [line.strip().split(". ")[0] for line in Faults(tmp_path).splitlines()] == [
        "The data has 5 faults",
        "train.csv, line 4: there is no file 'train/2.wav'",
        "train.csv, line 6: it has 3 cells, but the header names 2",
        "train/4.wav: it has no transcript",
        "train/lost.wav: it has no transcript",
        "test.csv, line 3: test/1.wav: it is empty.",
    ]


def test_a_blank_transcript_is_silence_unless_most_are(tmp_path):
    table = made_up.Write(tmp_path) / "train.csv"
    table.write_text(table.read_text().replace("dab", ""))
    assert Checked(tmp_path)["train"]["train/4.wav"] == ""
    table.write_text("path,text\n" + "".join(f"train/{n}.wav,{'a' * (n < 2)}\n" for n in range(6)))
    assert "train.csv, line 4: it has no transcript, like 4 of the set's 6" in Faults(tmp_path)


@pytest.mark.parametrize("placeholder", ["TODO", "nan", "?"])
def test_a_placeholder_is_no_transcript(tmp_path, placeholder):
    table = made_up.Write(tmp_path) / "train.csv"
    table.write_text(table.read_text().replace("dab", placeholder))
    assert f"line 6: its text is {placeholder}, which stands for a missing" in Faults(tmp_path)


def test_a_table_that_is_partly_transcribed_is_refused(tmp_path):
    for n in range(30):
        made_up.Save(tmp_path / f"{n}.wav", made_up.Speak("a", take=n))
    rows = "".join(f"{n}.wav,{'a' * (n < 24)}\n" for n in range(30))
    (tmp_path / "train.csv").write_text(f"path,text\n{rows}")
    assert "like 6 of the set's 30 rows" in Faults(tmp_path)
    assert len(catalogues.Sets(SpeechInput, tmp_path, max_blank_share=1.0)["train"]) == 30


def test_common_voice(tmp_path):
    said = ['"Yes', 'no"', '"Well."', '"""Hi,"" I said"', "dev", "test", *["other"] * 7]
    rows = [f"speaker{n}\tcv_{n}.mp3\t{text}\t2\t\n" for n, text in enumerate(said)]
    for n in range(len(said)):
        made_up.Save(tmp_path / f"en/clips/cv_{n}.mp3", made_up.Speak("ab", take=n))
    tables = {"train": rows[:4], "dev": rows[4:5], "test": rows[5:6], "validated": rows[:7]}
    for name, own in (tables | {"invalidated": rows[7:9], "other": rows[9:]}).items():
        header = "client_id\tpath\tsentence\tup_votes\tsegment\n"
        (tmp_path / f"en/{name}.tsv").write_text(header + "".join(own))
    (tmp_path / "en/clip_durations.tsv").write_text("clip\tduration[ms]\ncv_0.mp3\t160\n")
    train = {
        "cv_0.mp3": '"Yes',
        "cv_1.mp3": 'no"',
        "cv_2.mp3": '"Well."',
        "cv_3.mp3": '"Hi," I said',
    }
    expected = {"train": train, "dev": {"cv_4.mp3": "dev"}, "test": {"cv_5.mp3": "test"}}
    assert Checked(tmp_path) == Checked(tmp_path / "en") == expected
    assert Checked(tmp_path / "en/train.tsv") == {"train": train}
    for name in expected:  # A delta release has no sets.
        (tmp_path / f"en/{name}.tsv").unlink()
    assert list(Checked(tmp_path)["train"]) == [f"cv_{n}.mp3" for n in range(7)]


@pytest.mark.parametrize(
    ("tables", "recordings"),
    [
        (
            {
                "train_manifest.json": '{"audio_filepath": "a.wav", "duration":0.2, "text": "yes"}',
                "test_manifest.json": '{"audio_filepath": "b.wav", "duration": 160, "text": "no"}',
                "config.json": '{"rate": 8000}',
            },
            ["a.wav", "b.wav"],
        ),
        (
            {
                "train/metadata.csv": "file_name,transcription\na.wav,yes",
                "test/metadata.csv": "file_name,transcription\nb.wav,no",
            },
            ["train/a.wav", "test/b.wav"],
        ),
        (
            {"metadata.csv": "file_name,sentence\ndata/train/a.wav,yes\ndata/test/b.wav,no"},
            ["data/train/a.wav", "data/test/b.wav"],
        ),
        ({"train.csv": 'a|"Y, es|yes\n', "test.csv": "b|no"}, ["wavs/a.wav", "wavs/b.wav"]),
    ],
    ids=["nemo", "audiofolder", "audiofolder with one table", "lj speech"],
)
def test_published_manifests(tmp_path, tables, recordings):
    for name, text in zip(recordings, ["yes", "no"], strict=True):
        made_up.Save(tmp_path / name, made_up.Speak(text))
    sets = catalogues.Sets(SpeechInput, catalogues.WriteFiles(tmp_path, tables))
    found = {
        split: [(x.label, len(ReadSamples(x, 8000))) for x in own] for split, own in sets.items()
    }
    assert found == {"train": [("yes", 1920)], "test": [("no", 1280)]}


def WriteSegments(folder, rows):
    """`long.wav` lasts 2 s, and each of its samples says where it is."""
    made_up.Save(folder / "long.wav", np.arange(16000, dtype=np.int16))
    lines = [json.dumps({"path": "long.wav", "text": "a", **row}) for row in rows]
    return catalogues.WriteFiles(folder, {"train.jsonl": "\n".join(lines)})


@pytest.mark.parametrize(
    "rows",
    [
        [{"duration": 1.25}, {"offset": 1.5, "duration": 0.5}],
        [{"start": 0, "end": 1.25}, {"start": 1.5, "end": 2.03}],
        [{"end_time": "00:00:01,250"}, {"start_time": "0:01.5"}],
        [{"start_ms": 0, "end_ms": 1250}, {"start_ms": 1500, "duration_ms": 500}],
        [{"End time (s)": 1.25}, {"start_seconds": 1.5}],
    ],
)
def test_segments_of_a_recording(tmp_path, rows):
    first, second = catalogues.Sets(SpeechInput, WriteSegments(tmp_path, rows))["train"]
    assert (first.name, second.name) == ("long.wav@0.0", "long.wav@1.5")
    np.testing.assert_array_equal(ReadSamples(first, 8000) * 32768, range(10000))
    np.testing.assert_array_equal(ReadSamples(second, 8000) * 32768, range(12000, 16000))


@pytest.mark.parametrize(
    "row", [{"duration": 1.9}, {"offset": 0, "duration": 1.99}, {"begin_time": 60, "end_time": 62}]
)
def test_times_that_describe_the_whole_file(tmp_path, row):
    [example] = catalogues.Sets(SpeechInput, WriteSegments(tmp_path, [row]))["train"]
    assert len(ReadSamples(example, 8000)) == 16000


def test_segments_whose_times_are_not_found_are_refused(tmp_path):
    rows = [{"t0": n / 2, "t1": n / 2 + 0.5, "text": text} for n, text in enumerate("abcd")]
    faults = Faults(WriteSegments(tmp_path, rows))
    assert "line 1: long.wav has 4 different transcripts, and no times" in faults


def test_segments_whose_ends_are_not_found_are_refused(tmp_path):
    rows = [{"start": n / 2, "finish": n / 2 + 0.5, "text": text} for n, text in enumerate("ab")]
    faults = Faults(WriteSegments(tmp_path, rows))
    assert "line 1: long.wav has 2 segments with a start and no end" in faults


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        ((0, 1), [1, 3]),
        ((2, 1), [3, 1]),
        ("AB", [1, 3]),
        ((2.0, 1.0), [3, 1]),
        ((2, 2), [2, 2]),
        (("tv", "tv"), [2, 2]),
    ],
)
def test_a_row_may_name_its_channel(tmp_path, channels, expected):
    made_up.Save(tmp_path / "call.wav", np.tile(np.int16([1, 3]), [16000, 1]))
    rows = [f"call.wav,{own},{n},{n + 1},{'ab'[n]}" for n, own in enumerate(channels)]
    catalogues.WriteFiles(tmp_path, {"train.csv": "\n".join(["path,channel,start,end,wrd", *rows])})
    found = sorted(catalogues.Sets(SpeechInput, tmp_path)["train"], key=lambda x: x.label)
    assert [set(ReadSamples(x, 8000) * 32768) for x in found] == [{x} for x in expected]


@pytest.mark.parametrize("channels", [(1, 1), (0, 2), ("agent", "customer")])
def test_channels_that_a_row_names_unclearly_are_not_mixed(tmp_path, channels):
    rows = [f"call.wav,{own},{n},{n + 1},{'ab'[n]}" for n, own in enumerate(channels)]
    catalogues.WriteFiles(tmp_path, {"train.csv": "\n".join(["path,channel,start,end,wrd", *rows])})
    made_up.Save(tmp_path / "call.wav", np.tile(np.int16([1, 3]), [16000, 1]))
    assert "it has 2 channels, and it is not clear which is meant by" in Faults(tmp_path)
    made_up.Save(tmp_path / "call.wav", np.arange(16001, dtype=np.int16))
    assert len(catalogues.Sets(SpeechInput, tmp_path)["train"]) == 2


def test_impossible_times_are_refused(tmp_path):
    rows = [(1, 3), (500, 900), (1, 1), (-1, 1), ("soon", 1)]
    faults = Faults(WriteSegments(tmp_path, [{"start": a, "end": b} for a, b in rows]))
    assert "line 1: long.wav: it lasts 2.00 s, so it has no segment from 1 to 3 s" in faults
    assert "line 2: long.wav: it lasts 2.00 s, so it has no segment from 500" in faults
    assert "line 3: it ends at 1 s, and starts at 1 s" in faults
    assert "line 4: its start, '-1', is not a time" in faults
    assert "line 5: its start, 'soon', is not a time" in faults


@pytest.mark.parametrize(("recordings", "are_whole"), [(12, True), (2, False)])
def test_recordings_are_held_out_whole_if_there_are_enough(tmp_path, recordings, are_whole):
    rows, each = ["path,text,start,duration"], 60 // recordings
    for n in range(recordings):
        made_up.Save(tmp_path / f"{n}.wav", made_up.Speak("a" * each, take=n))
        rows += [f"{n}.wav,a,{0.08 * k:.2f},0.08" for k in range(each)]
    (tmp_path / "all.csv").write_text("\n".join(rows))
    sets = Checked(tmp_path, dev_share=0.2)
    train, dev = ({name.partition("@")[0] for name in sets[split]} for split in ("train", "dev"))
    assert dev and train.isdisjoint(dev) == are_whole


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
    assert "too few different utterances" in summary and "group_columns" not in summary


def test_one_speaker_is_told_how_to_hold_some_out(tmp_path):
    rows = "".join(f"{n},a,ann\n" for n in range(60))
    (tmp_path / "t.csv").write_text("path,text,speaker_id\n" + rows)
    for n in range(60):
        made_up.Save(tmp_path / f"{n}.wav", [n / 100])
    p = SpeechInput.Params(data_dir=str(tmp_path / "t.csv"), dev_share=0.2)
    assert "set input.group_columns=[]" in p.Instantiate().Summary()
    assert p.Set(group_columns=[], split="dev").Instantiate().examples


@pytest.mark.parametrize(
    ("layout", "cure"),
    [("table", "train.csv"), ("fsdd", "recordings/"), ("librispeech", "train-clean-100")],
)
def test_the_wrong_folder(tmp_path, layout, cure):
    assert "does not exist" in Faults(tmp_path / "gone", layout)
    with pytest.raises(DataError, match=cure):
        Checked(tmp_path, layout)


def test_a_speaker_in_the_third_column_is_not_taken_for_the_text(tmp_path):
    texts = ["yes", "no", "yes no"]
    for number, text in enumerate(texts):
        made_up.Save(tmp_path / f"wavs/{number}.wav", made_up.Speak(text))
    rows = "".join(f"{number}|{text}|anna\n" for number, text in enumerate(texts))
    with pytest.raises(DataError, match="third column, with values such as 'anna'"):
        catalogues.Sets(SpeechInput, catalogues.WriteFiles(tmp_path, {"metadata.csv": rows}))
    catalogues.WriteFiles(tmp_path, {"metadata.csv": f"path|text|speaker\n{rows}"})
    assert sorted(x.label for x in catalogues.Sets(SpeechInput, tmp_path)["train"]) == sorted(texts)
