"""Input generators: Lingvo's `base_input_generator` module."""

from lingo.core.data.generators.base import BaseInputGenerator
from lingo.core.data.generators.tiny import BaseTinyDatasetInput

__all__ = ["BaseInputGenerator", "BaseTinyDatasetInput"]
