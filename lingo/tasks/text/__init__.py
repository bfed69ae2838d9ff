"""Classifiers of text that start from a published encoder."""
