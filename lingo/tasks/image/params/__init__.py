"""The registered image models."""
