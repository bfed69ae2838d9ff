import ast
import importlib
import inspect
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from lingo import core
from lingo.core.flat_names import HOMES

ROOT = Path(core.__file__).parents[2]


def test_type_checkers_see_the_same_table():
    twin = next(n for n in ast.parse(inspect.getsource(core)).body if isinstance(n, ast.If))
    *imports, exported = twin.body
    homes = {a.asname: f"{node.module}.{a.name}" for node in imports for a in node.names}
    assert homes == {name: f"lingo.core.{home}" for name, home in HOMES.items()}
    assert ast.literal_eval(exported.value) == dir(core)


@pytest.mark.parametrize("name", dir(core))
def test_both_import_forms_give_the_home_itself(name):
    home = importlib.import_module(f"lingo.core.{HOMES[name]}")
    assert importlib.import_module(f"lingo.core.{name}") is getattr(core, name) is home
    assert home.__spec__.name == home.__name__ == f"lingo.core.{HOMES[name]}"
    assert all(hasattr(home, public) for public in home.__all__)


def test_an_unknown_name_is_an_import_error():
    with pytest.raises(ImportError):
        from lingo.core import nothing  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("lingo.core.nothing")


def test_params_and_the_list_of_models_need_no_tensorflow():
    script = """if True:
        import sys
        from lingo.core.hyperparams import Params
        from lingo.core import nested_map
        from lingo import model_registry
        assert "image.mnist.LeNet5" in model_registry.ListModels()
        assert "tensorflow" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.slow
def test_mypy_checks_params_in_a_users_file(tmp_path):
    source = """\
        from lingo.core import base_layer, layers

        class Mine(base_layer.BaseLayer):
            class Params(base_layer.BaseLayer.Params):
                depth: int = 1

        p = layers.FCLayer.Params(name="fc", input_dim=2)
        p.output_dim = 3
        depth: int = Mine(Mine.Params(depth=2)).params.depth
        p.outptu_dim = 3  # wrong
        p.input_dim = "wide"  # wrong
        layers.FCLayer.Params(inptu_dim=2)  # wrong
        Mine.Params(depth="deep")  # wrong
        Mine(Mine.Params()).params.dpeth  # wrong
        p.Copy().Set(name="other").nmae  # wrong
    """
    path = tmp_path / "mine.py"
    path.write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", path]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    flagged = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    wrong = {n for n, line in enumerate(source.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, report
