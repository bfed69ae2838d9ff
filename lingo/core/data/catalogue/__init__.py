"""One catalogue of a user's examples, and one indexed input, for every task.

A task derives from `CatalogueInput`, and says how to list, load and collate its examples. In the
order in which the data passes through them:

- `listing` finds the files, tables and `class_folders`, and the set that each is marked for.
- `examples` checks each example once, and keeps the result in the `cache`.
- `splitting` holds out a dev set, and keeps copies and groups on one side.
- `run_sets` remembers the outcome, so that every later job of a run reads the same sets.
- `indexed_input` makes batches of one set, and `class_input` does so for a classifier.
  `label_input` adds labels that are several classes, or a number.
- `frozen_features` caches the outputs of a network's frozen layers for a set.

`class_cues` measures what tells the classes apart, so that a task's defaults can keep it.
"""

from lingo.core.data.catalogue.class_input import ClassInput
from lingo.core.data.catalogue.examples import Example, Examples, Inspection
from lingo.core.data.catalogue.indexed_input import CatalogueInput, Stack
from lingo.core.data.catalogue.label_input import LabelInput
from lingo.core.data.catalogue.listing import Listing, Origin
from lingo.core.data.catalogue.splitting import HoldOut

__all__ = [
    "CatalogueInput",
    "ClassInput",
    "Example",
    "Examples",
    "HoldOut",
    "Inspection",
    "LabelInput",
    "Listing",
    "Origin",
    "Stack",
]
