"""Input generators: Lingvo's `base_input_generator` module."""

from lingo.core.data.generators.base import BaseInputGenerator
from lingo.core.data.generators.files import BaseInputGeneratorFromFiles, BaseSequenceInputGenerator
from lingo.core.data.generators.own import BaseArrayInput, BaseDatasetInput
from lingo.core.data.generators.tiny import BaseTinyDatasetInput

__all__ = [
    "BaseArrayInput",
    "BaseDatasetInput",
    "BaseInputGenerator",
    "BaseInputGeneratorFromFiles",
    "BaseSequenceInputGenerator",
    "BaseTinyDatasetInput",
]
