"""lingo: a params-driven layer and model zoo on TensorFlow."""
