"""The layer contract: what every layer promises, as checks that any layer can be held to.

>>> from lingo.core import layers
>>> example = Example(layers.DropoutLayer.Params(keep_prob=0.5), [Floats("batch", 4)])
>>> for outcome in Check(example, ["function", "padding"]):
...     print(outcome)
function: passed
padding: not applicable: no input is Paddings
"""

from lingo.core.testing.contract.checking import CLAUSES, Check, ContractError, Outcome, Run
from lingo.core.testing.contract.example import Example, Floats, Given, Ids, Paddings, Steps

__all__ = [
    "CLAUSES",
    "Check",
    "ContractError",
    "Example",
    "Floats",
    "Given",
    "Ids",
    "Outcome",
    "Paddings",
    "Run",
    "Steps",
]
