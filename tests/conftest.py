import gc
import os
from pathlib import Path

import hypothesis
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import tensorflow as tf

from lingo.core.devices import local

local.MakeCpus(4)  # For the tests of replicas, stages and shards. It must precede the first op.

hypothesis.settings.register_profile(
    "lingo", derandomize=True, deadline=None, database=None, max_examples=100
)
hypothesis.settings.load_profile("lingo")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")


def _FoldersWithoutSlowTests(config):
    """The folders that are searched for quick tests only. Tests that were asked for always run."""
    if config.option.all or config.option.markexpr or config.option.keyword:
        return []
    paths = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    return [path for path in paths if path.is_dir()]


def pytest_collection_modifyitems(config, items):
    folders = _FoldersWithoutSlowTests(config)
    named = [
        (config.invocation_params.dir / argument.partition("::")[0]).resolve()
        for argument in config.args
    ]
    kept, left_out = [], []
    for item in items:
        is_left_out = folders and item.get_closest_marker("slow") and item.path not in named
        (left_out if is_left_out else kept).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def pytest_terminal_summary(terminalreporter, config):
    if _FoldersWithoutSlowTests(config):
        terminalreporter.write_line("The tests marked slow were left out. --all runs them too.")


def pytest_collection_finish():
    gc.set_threshold(100_000)  # As the trainer does.
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and recorded reference values that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared, which is not part of the repository")
    return folder


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Catalogues of made-up data stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seed(request):
    """No test's weights depend on which tests ran before it in its process.

    Seeding makes TensorFlow optimise every traced function anew, which takes over a second for a
    picture's decoder. So tests that share one and draw no random numbers are marked `unseeded`.
    """
    if not request.node.get_closest_marker("unseeded"):
        tf.random.set_seed(0)
