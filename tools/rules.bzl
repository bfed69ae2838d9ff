"""Rules that hand over to ./run, so that Bazel and a shell share one program and environment.

Bazel's own Python rules download further rules and an interpreter; these need no network.
"""

_FlagInfo = provider("A flag for the trainer.", fields = ["name", "value"])

# What ./run needs to find Python, and pip its packages, when a test is the first to make .venv.
_SETUP_ENV = [
    "HOME",
    "HTTPS_PROXY",
    "NO_PROXY",
    "PIP_CERT",
    "PIP_CONFIG_FILE",
    "PIP_EXTRA_INDEX_URL",
    "PIP_FIND_LINKS",
    "PIP_INDEX_URL",
    "PIP_NO_INDEX",
    "PYTHON",
    "https_proxy",
    "no_proxy",
]

def _trainer_flag_impl(ctx):
    return [_FlagInfo(name = ctx.label.name, value = ctx.build_setting_value)]

trainer_flag = rule(
    doc = "A Bazel flag that reaches the trainer as --<name>=<value>, unless it is empty.",
    implementation = _trainer_flag_impl,
    build_setting = config.string(flag = True),
)

def _quote(word):
    return "'" + word.replace("'", "'\\''") + "'"

def _launcher_impl(ctx):
    flags = [target[_FlagInfo] for target in ctx.attr.flags]
    words = [_quote("--{}={}".format(flag.name, flag.value)) for flag in flags if flag.value]
    launcher = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.expand_template(
        template = ctx.file._template,
        output = launcher,
        substitutions = {
            "{{run}}": "{}/{}".format(ctx.workspace_name, ctx.file._run.short_path),
            "{{flags}}": " ".join(words),
        },
        is_executable = True,
    )
    return [DefaultInfo(executable = launcher, runfiles = ctx.runfiles([ctx.file._run]))]

_ATTRS = {
    "flags": attr.label_list(providers = [_FlagInfo]),
    "_run": attr.label(default = "//:run", allow_single_file = True),
    "_template": attr.label(default = "//tools:launcher.sh.tpl", allow_single_file = True),
}

lingo_binary = rule(
    doc = "Calls ./run in the folder that the user stands in.",
    implementation = _launcher_impl,
    attrs = _ATTRS,
    executable = True,
)

def _lingo_test_impl(ctx):
    return _launcher_impl(ctx) + [RunEnvironmentInfo(inherited_environment = _SETUP_ENV)]

_lingo_test = rule(implementation = _lingo_test_impl, attrs = _ATTRS, test = True)

def lingo_test(name, tags = [], **kwargs):
    """Calls ./run with `args`, and passes if that succeeds.

    It reads the checkout and .venv in place, behind Bazel's back, so it is neither sandboxed
    ("local") nor answered from the cache ("external").
    """
    _lingo_test(name = name, tags = tags + ["external", "local"], **kwargs)
