"""`--config`."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lingo import trainer
from lingo.commands import config_file

LENET = 'model = "image.mnist.LeNet5"\n'


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes `study/s.toml`, which is not where the user stands, and returns its flag."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study").mkdir()

    def Write(text, encoding="utf-8"):
        (tmp_path / "study/s.toml").write_bytes(text.encode(encoding))
        return "--config=study/s.toml"

    return Write


def Parsed(*words):
    return trainer._Parser().parse_args(words)


def Params(main, *words):
    lines = main("--mode=inspect_params", *words).out.splitlines()
    return dict(line.split(" : ", 1) for line in lines)


def test_keys_are_flags_and_paths_start_from_the_file(write, tmp_path):
    here = tmp_path / "study"
    (here / "near.py").touch()
    text = """
        logdir = "runs/a"
        data_dir = "../my data"
        init_from = "~/run"
        reset_trainer = true
        seed = 7
        inputs = ["x.png", "/y.png"]
        prompt = "a/b"
        model_imports = ["lib/my.py, near", "some.package"]
    """
    expected = Parsed(
        *(f"--logdir={here}/runs/a", f"--data_dir={tmp_path}/my data", "--init_from=~/run"),
        *("--reset_trainer", "--seed=7", f"--inputs={here}/x.png", "--inputs=/y.png"),
        *(f"--model_imports={x}" for x in (here / "lib/my.py", here / "near.py", "some.package")),
        "--prompt=a/b",
    )
    for saved, encoding in ((text, "utf-8"), (text.replace("\n", "\r\n"), "utf-8-sig")):
        assert vars(Parsed(write(saved, encoding))) | {"config": expected.config} == vars(expected)


def test_an_encoding_is_checked_and_gets_one_name(write, capsys):
    assert Parsed().encoding is None
    assert Parsed("--encoding=Windows-1250").encoding == "cp1250"
    assert Parsed(write('encoding = "UTF16"')).encoding == "utf-16"
    for flag in ("--encoding=base64", "--encoding=", write('encoding = "polish"')):
        with pytest.raises(SystemExit, match="2"):
            Parsed(flag)
        assert "is not an encoding of text" in capsys.readouterr().err


def test_a_new_flag_needs_no_more_code(write, tmp_path):
    parser = trainer._Parser()
    parser.add_argument("--notes", metavar="FILE")
    assert parser.parse_args([write('notes = "n.txt"')]).notes == str(tmp_path / "study/n.txt")


def test_flags_win_even_when_they_say_the_default(write):
    config = write('mode = "predict"\nreset_trainer = true\nseed = 3\ninputs = "a"\nlogdir = "r"')
    args = Parsed("--mode=sync", "--reset_trainer=false", config, "--seed=0", "--inputs=b")
    assert (args.mode, args.reset_trainer, args.seed, args.inputs) == ("sync", False, 0, ["b"])
    assert args.logdir.name == "r"


@pytest.mark.parametrize(
    "overrides",
    [
        'model_params_override = "train.optimizer:SGD; task.batch_norm=yes;'
        'task.window_shapes:[(2,2),(3,3)];input.ckpt:d/m"',
        'model_params_override = ["train.optimizer:SGD", """task.batch_norm:yes\n'
        'task.window_shapes:[(2,2),(3,3)]\ninput.ckpt:d/m"""]',
        '[model_params_override]\ntrain.optimizer = "SGD"\n"input.ckpt" = "d/m"\n'
        "[model_params_override.task]\nbatch_norm = true\nwindow_shapes = [\n[2, 2],\n[3, 3]]",
    ],
    ids=["text", "list", "table"],
)
def test_each_way_to_write_overrides(main, write, tmp_path, overrides):
    params = Params(main, write(LENET + overrides))
    assert params["task.train.optimizer.cls"].endswith("SGD")
    assert params["task.batch_norm"] == "True"
    assert params["task.window_shapes"] == "[(2, 2), (3, 3)]"
    assert params["input.ckpt"] == repr(str(tmp_path / "study/d/m"))


def test_any_override_on_the_command_line_beats_any_in_the_file(main, write):
    config = write(
        LENET + 'max_steps = 5\nmodel_params_file_override = "p.txt"\n'
        "[model_params_override]\ntrain.max_steps = 4\ninput.batch_size = 3\n"
        "train.learning_rate = 0.5"
    )
    Path("study/p.txt").write_text("input.batch_size:2\ntask.dropout_prob:0.4")
    Path("p.txt").write_text("train.learning_rate:0.25")
    keys = ("task.train.max_steps", "input.batch_size", "task.train.learning_rate")
    params = Params(main, config)
    assert [params[key] for key in keys] == ["5", "3", "0.5"]
    words = ("--model_params_override=train.max_steps:6", "--model_params_file_override=p.txt")
    params = Params(main, config, *words)
    assert [params[key] for key in (*keys, "task.dropout_prob")] == ["6", "3", "0.25", "0.4"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('input.file_pattern = "text:a*.txt,b.txt"', "'text:{}/a*.txt,{}/b.txt'"),
        ('input.file_pattern = [["tfrecord:a@2", 1]]', "[['tfrecord:{}/a@2', 1]]"),
        ('input.tokenizer.spm_model = "v.model"', "'{}/v.model'"),
        ('input.words = "./v.txt"', "'{}/v.txt'"),
        ('input.split = "train"', "train"),
        ('input.data_dir = "None"', "None"),
    ],
)
def test_which_params_are_paths(write, tmp_path, line, expected):
    (setting,) = Parsed(write(f"[model_params_override]\n{line}")).config.overrides
    assert setting.text == expected.replace("{}", str(tmp_path / "study"))


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ('\nlog_dir = "a"', ["line 3", "no flag log_dir", "Did you mean logdir?"]),
        ("[train]\nlearning_rate = 1", ["line 3", "no flag train.learning_rate", "under ["]),
        ('config = "s.toml"', ["line 2", "no flag config"]),
        ("seed = -1", ["line 2", "--seed", "'-1'"]),
        ("seed = [1, 2]", ["line 2", "one value"]),
        ("max_steps = 1.5", ["line 2", "max_steps", "'1.5'"]),
        ('run_locally = "abacus"', ["line 2", "abacus"]),
        ('logdir = ""', ["line 2", "empty"]),
        ('logdir = "gs://b/r"', ["line 2", "local path"]),
        ("logdir = runs", ["line 2", "not TOML", "quotes"]),
        ('logdir = "C:\\data"', ["line 2", "single quotes"]),
        ('logdir = "runs\\first"', ["line 2", "escapes", "single quotes"]),
        ('[model_params_override]\ninput.data_dir = "a\\train"', ["line 3", "single quotes"]),
        ('model = "again"\n', ["line 2", "once"]),
        ('inputs = [\n"a",\n', ["line 3", "Close the bracket"]),
        ("inputs = " + "[" * 5000, ["nested too deeply"]),
        ("#" * 70000, ["over the limit"]),
        ("[model_params_override]\n\ntrain.max_step = 1", ["line 4", "Did you mean"]),
        ("[model_params_override]\nseed = 1", ["line 3", "Move it above"]),
        ('mode = "inspect_params"\ninputs = "a"', ["line 3", "has no effect"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_is_named_with_its_line(main, write, text, phrases):
    mode = [] if "mode =" in text else ["--mode=inspect_params"]
    main(write(LENET + text), *mode, status=2).Says("s.toml", *phrases)


def test_a_missing_file(main):
    main("--config=nowhere.toml", status=2).Says("nowhere.toml", "No such file")


def test_one_file_serves_training_and_scoring(main, write, finished, toy):
    config = write(
        f'model = "toy.Plain"\nmodel_imports = {json.dumps(toy.__file__)}\nlogdir = "tuned"\n'
        f"init_from = {json.dumps(str(finished().path))}\nreset_trainer = true\nmax_steps = 2\n"
        'output_dir = "for predict alone"'
    )
    trained = main(config).Says("start afresh").result
    assert (trained["start_step"], trained["step"]) == (0, 2) and Path("study/tuned").is_dir()
    assert main(config, "--job=evaler_test").result["eval_test"] == trained["eval_test"]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("config") / "s.toml"


@given(st.lists(st.lists(st.sampled_from(["", "[t]", "# x", "k = 1", "]", "é"]), max_size=4)))
def test_lines_are_counted_through_values_that_look_like_statements(scratch, bodies):
    text, expected = "", []
    for number, body in enumerate(bodies):
        value = "".join(f"{line}\n" for line in body)
        expected.append((text.count("\n") + 2, [f"t{number}", "k"], value))
        text += f"[t{number}]\nk = '''\n{value}'''  # ]\n"
    scratch.write_text(text, "utf-8")
    assert list(config_file._Entries(scratch)) == expected
