"""The workloads on which lingo is timed against other frameworks."""
