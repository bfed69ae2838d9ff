"""The task families. Each has its input, its model and its registered `params/`."""
