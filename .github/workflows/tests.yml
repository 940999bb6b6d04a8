# The README's two commands on real machines of each kind. `.ci/run` has the longer checks.
name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      BIN: ${{ startsWith(matrix.os, 'windows') && '.venv/Scripts' || '.venv/bin' }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m venv .venv && "$BIN/pip" install . && "$BIN/brograph" demo
      - run: |
          "$BIN/pip" install -e '.[test]' && "$BIN/pytest" -n auto
