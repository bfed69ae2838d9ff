# No external repositories: the Python packages are those of ./run, so Bazel fetches nothing.
workspace(name = "lingo")
