"""The library, under Lingvo's flat module names: `from lingo.core import layers, py_utils`.

The code lives in layered packages (see docs/architecture.md). This table is the one place that
maps a public name to its home, and nothing is imported until it is asked for. A module's public
names are those in its `__all__`.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

_HOMES = {
    "activations": "layers.activations",
    "attention": "layers.attention.time_major",
    "base_input_generator": "data.generators",
    "base_layer": "base.layer",
    "base_model": "model.base_model",
    "base_model_params": "model.model_params",
    "batch_major_attention": "layers.attention.batch_major",
    "bn_layers": "layers.normalization",
    "builder_layers": "layers.combinators",
    "checkpointer": "runtime.checkpointer",
    "cluster": "devices.cluster",
    "cluster_factory": "devices.cluster_factory",
    "conformer_layer": "layers.conformer",
    "conv_layers_with_time_padding": "layers.convolution.time_padded",
    "early_stop": "model.early_stop",
    "hooks": "runtime.hooks",
    "hyperparams": "params",
    "layer_contract": "testing.contract",
    "layers": "layers",
    "layers_with_attention": "layers.attention.transformer",
    "learner": "model.learner",
    "metrics": "model.metrics",
    "nested_map": "params.nested_map",
    "optimizer": "model.optimizer",
    "py_utils": "py_utils",
    "recurrent": "layers.recurrent.scan",
    "rnn_cell": "layers.recurrent.cells",
    "rnn_layers": "layers.recurrent.rnn_layers",
    "schedule": "model.schedule",
    "task_scheduler": "model.task_scheduler",
    "test_utils": "testing.test_utils",
    "tshape": "base.tshape",
}


def PublicNamesOf(module: str) -> list[str]:
    """The public modules that may export what `module` defines, the nearest first."""
    parts = module.split(".")

    def Shared(home: str) -> int:
        return len(os.path.commonprefix([parts, f"{__name__}.{home}".split(".")]))

    near = [name for name, home in _HOMES.items() if Shared(home) > len(__name__.split("."))]
    near.sort(key=lambda name: (-Shared(_HOMES[name]), _HOMES[name].count(".")))
    return [f"{__name__}.{name}" for name in near]


class _FlatNameImporter:
    """Serves `from lingo.core.gpipe import X` and `import lingo.core.gpipe` from the table."""

    def find_spec(self, fullname: str, *_: object) -> ModuleSpec | None:
        package, _dot, name = fullname.rpartition(".")
        if package != __name__ or _HOMES.get(name, name) == name:
            return None
        return importlib.util.spec_from_loader(fullname, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # The import system returns whatever stands in sys.modules once this is done.
        home = _HOMES[module.__name__.rpartition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"{__name__}.{home}")


sys.meta_path.append(_FlatNameImporter())

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"lingo.core has no module {name!r}. It has {', '.join(_HOMES)}.")
        return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted(_HOMES)
