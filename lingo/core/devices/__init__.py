"""Where a model runs: the cluster, its jobs and their devices."""
