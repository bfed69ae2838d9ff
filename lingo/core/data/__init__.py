"""Input generators, and the readers of users' files."""
