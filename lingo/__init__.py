"""lingo: a params-driven layer and model zoo on TensorFlow. Importing this loads no TensorFlow."""

from lingo.runs.run import Load, Run, Train

__all__ = ["Load", "Run", "Train"]
