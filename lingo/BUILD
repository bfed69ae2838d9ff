load("//tools:rules.bzl", "lingo_binary", "lingo_test", "trainer_flag")

# .bazelrc gives each its short name.
FLAGS = [
    "data_dir",
    "logdir",
    "max_steps",
    "mode",
    "model",
]

[trainer_flag(
    name = name,
    build_setting_default = "",
) for name in FLAGS]

lingo_binary(
    name = "trainer",
    flags = FLAGS,
    visibility = ["//visibility:public"],
)

# Trains, checkpoints and evaluates, in a scratch folder.
lingo_test(
    name = "trainer_test",
    size = "large",
    args = [
        "--model=test.MnistV2",
        "--max_steps=2",
    ],
)
