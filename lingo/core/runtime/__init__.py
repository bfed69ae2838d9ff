"""What runs a model: the training loop and its hooks, checkpoints, evaluation, the run's folder."""
