"""The registered classifiers of text."""
