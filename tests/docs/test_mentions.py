"""What the manual names, exists."""

import re
from pathlib import Path

import pytest

from lingo import model_registry, trainer
from lingo.core import base_input_generator, learner, optimizer, schedule, tokenizers
from lingo.core.params import trees
from tests.docs import pages

OTHER_PROGRAMS_FLAGS = {"--constraint", "--output_user_root", "--upgrade", "--kills", "--steps"}
OTHER_PROGRAMS_FLAGS |= {"--enable_eager_execution", "--all"}  # Those of tests.
OTHER_PROGRAMS_FLAGS |= {"--xla_cpu_prefer_vector_width"}
FILE_NAME = r"^train\.(csv|jsonl?|src|tgt|toml|tsv|txt|xlsx|[a-z]{2})(\.\w+)?$"

every_page = pytest.mark.parametrize("page", pages.PATHS)


def Prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", pages.Text(page))


def Code(page, pattern):
    """The spans of code in a page's prose, as far as they start with this."""
    spans = re.findall(r"`([^`]+)`", Prose(page))
    return {match[0] for span in spans if (match := re.match(pattern, span))}


@every_page
def test_links(page):
    without_code = re.sub(r"`[^`]+`", "code", Prose(page))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code):
        path = (pages.PATHS[page].parent / (target or page)).resolve()
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", Prose(path.name))
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_index_leads_to_every_page():
    paths = [path.relative_to(pages.ROOT / "docs") for path in pages.ROOT.glob("docs/**/*.md")]
    paths.remove(Path("index.md"))
    assert not [path for path in paths if f"({path})" not in pages.Text("index.md")]


@every_page
def test_files(page):
    paths = re.findall(r"(?<![\w/])(?:tools|tests|benchmarks)/[\w/.]*\w", pages.Text(page))
    assert not [path for path in paths if not (pages.ROOT / path).exists()]


@every_page
def test_flags(page):
    flags = set(trainer._Parser()._option_string_actions) | OTHER_PROGRAMS_FLAGS
    assert not Code(page, r"--\w+") - flags


@every_page
def test_models(page):
    names = Code(page, r"(image|lm|mt|asr|car|volume)\.\w+\.[A-Z]\w*|(bench|test)\.[A-Z]\w+")
    public = (pages.ROOT / "tests/public_names.txt").read_text("utf-8")
    unknown = names - set(model_registry.ListModels())
    assert not [name for name in unknown if f"lingo.tasks.{name}\n" not in public]


def KeysOf(params, key):
    """Every key within `params`, which lies at `key`."""
    for name, value in params.IterParams():
        yield f"{key}.{name}"
        for inner in trees.ParamsIn(value):
            yield from KeysOf(inner, f"{key}.{name}")


@pytest.fixture(scope="module")
def keys():
    """The keys that an override can have, without any list's indices."""
    roots = []
    for name in model_registry.ListModels():
        tree = model_registry.GetParams(name, "Train")
        if "task" in tree and model_registry.GetClass(name).__module__.startswith("lingo."):
            roots += [("task", tree.task), ("train", tree.task.train), ("input", tree.input)]
    choices = {
        "input": base_input_generator,
        "input.tokenizer": tokenizers,
        "train.learner": learner,
        "train.lr_schedule": schedule,
        "train.optimizer": optimizer,
    }
    for key, module in choices.items():
        classes = [getattr(module, name) for name in module.__all__]
        roots += [(key, cls.Params()) for cls in classes if hasattr(cls, "Params")]
    return {found for key, params in roots for found in KeysOf(params, key)}


def NamedKeys(text):
    """The keys in a text's code. After `input.augment.flip`, `.zoom` is short for a sibling."""
    last = ""
    for span in re.findall(r"`([^`]+)`(?:, | and | or )?|\S", text):
        if last and re.fullmatch(r"\.[a-z_]\w*", span):
            yield last.rpartition(".")[0] + span
            continue
        span = re.sub(r"\[\d+\]", "", span)
        found = re.findall(r"(?<![\w./])(?:task|train|input)(?:\.[a-z_]\w*)+(?![\w(])", span)
        found = [key for key in found if not re.search(FILE_NAME, key)]
        yield from found
        last = found[-1] if found else ""


@pytest.mark.parametrize("page", [x for x in pages.PATHS if not x.endswith("-params.md")])
def test_params(page, keys):
    assert not set(NamedKeys(Prose(page))) - keys


def test_a_key_must_be_real_as_a_whole(keys):
    text = """`train.lora.rank=8`, `input.augment.flip` and `.rank`; `task.classes[0].name`;
    `task.max_steps`, `x; input.learning_rate:1`, `train.csv`, `run.task.look_ahead_ms`."""
    wrong = {"input.augment.rank", "task.max_steps", "input.learning_rate"}
    assert set(NamedKeys(text)) - keys == wrong
    assert set(NamedKeys(text)) & keys == {
        "train.lora.rank",
        "input.augment.flip",
        "task.classes.name",
    }


def test_the_readme_quotes_its_figures_from_the_results():
    section = pages.Text("README.md").partition("## Results")[2].partition("\n## ")[0]
    figures = set(re.findall(r"\d+\.\d+%?", section))
    assert figures and figures <= set(re.findall(r"\d+\.\d+%?", pages.Text("results.md")))
