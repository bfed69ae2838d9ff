"""Readers of users' own files, as people really save them. They import no TensorFlow."""
