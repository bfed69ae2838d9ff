name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1" # The slow tests run once a week.

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest # It has Bazelisk, which fetches the Bazel that .bazelversion names.
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements.lock
      - run: .ci/run ${{ github.event_name == 'schedule' && '--all' || '' }}

  manual:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --requirement docs/requirements.txt
      - run: mkdocs build
