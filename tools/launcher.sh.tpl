#!/usr/bin/env bash
# The executable of each rule in rules.bzl, which fills in the parts in double braces.
set -euo pipefail

# Bazel starts this among its runfiles. Relative paths belong to the folder that the user stands
# in, or for a test to its scratch folder.
run=${TEST_SRCDIR:-$0.runfiles}/{{run}}
[[ $run == /* ]] || run=$PWD/$run
cd "${TEST_TMPDIR:-${BUILD_WORKING_DIRECTORY:-.}}"

if [[ ${1:-} == test && -n ${TESTBRIDGE_TEST_ONLY:-} ]]; then
  set -- "$@" -k "$TESTBRIDGE_TEST_ONLY" # From --test_filter.
fi

# The arguments after `--` come last, so that they win.
exec "$run" {{flags}} "$@"
