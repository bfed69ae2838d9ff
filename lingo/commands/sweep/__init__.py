"""`--mode=sweep`: a run for each of several settings, and which was best."""
