"""Holds every public layer to the layer contract.

The table is examples/<family>.py, each with a list `EXAMPLES`. To run one family, or one layer with
the outcome of each clause:

    pytest tests/core/layers/test_contract.py -k dropout/
    pytest tests/core/layers/test_contract.py -k DropoutLayer -rP
"""

import importlib.util
import inspect
import sys
from pathlib import Path

import pytest

from lingo.core import layer_contract
from lingo.core.testing import public_layers


def _Family(path):
    spec = importlib.util.spec_from_file_location(f"contract_examples_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # One family's mistake should not keep the others from running.
        return {f"{path.stem}/import": error}
    labels = [f"{path.stem}/{example.label}" for example in module.EXAMPLES]
    return {
        label if label not in labels[:index] else f"{label}-{index}": example
        for index, (label, example) in enumerate(zip(labels, module.EXAMPLES, strict=True))
    }


TABLE = {
    label: example
    for path in sorted(Path(__file__).with_name("examples").glob("*.py"))
    for label, example in _Family(path).items()
}


COSTLY_CLAUSES = ["unknown_sizes", "xla", "session"]
"""Each of these traces the layer and its gradients once more."""
QUICK_CLAUSES = [clause for clause in layer_contract.CLAUSES if clause not in COSTLY_CLAUSES]


@pytest.mark.parametrize(
    "clauses",
    [
        pytest.param(QUICK_CLAUSES, id="quick"),
        pytest.param(COSTLY_CLAUSES, id="costly", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("label", TABLE)
def test_keeps_the_contract(label, clauses):
    if isinstance(TABLE[label], Exception):
        raise TABLE[label]
    print(*layer_contract.Check(TABLE[label], clauses), sep="\n")


def test_every_public_layer_has_an_example():
    covered = {x.params.cls for x in TABLE.values() if isinstance(x, layer_contract.Example)}
    public = public_layers.PublicLayers("lingo.tasks.lm.layers")
    missing = [n for n, cls in public.items() if cls not in covered and not inspect.isabstract(cls)]
    assert not missing, "Add an example of each to examples/, or give a base an abstract method."
