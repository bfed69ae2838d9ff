"""Tasks, models, learners, optimisers, schedules and metrics."""
