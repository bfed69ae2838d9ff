load("//tools:rules.bzl", "lingo_test")

exports_files(["run"])

# Nothing is compiled, so no rule asks what the machine is.
platform(
    name = "host",
    visibility = ["//visibility:public"],
)

# One target, as each further one would import TensorFlow again. For a part of it, add
# --test_arg=tests/core or --test_filter=WORD.
lingo_test(
    name = "tests",
    size = "large",
    args = ["test"],
)
