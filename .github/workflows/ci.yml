name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * 1" # a new torch can break a commit that passed

permissions:
  contents: read

concurrency:
  group: ci-${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # A failed build of the kernels must not pass as skipped tests.
  SOMCAPS_REQUIRE_KERNELS: "1"
  # On Linux torch brings several GB of CUDA, and a runner's disk is small.
  PIP_NO_CACHE_DIR: "1"

jobs:
  checks:
    name: Every check, at the pinned torch
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash .ci/run

  tests:
    name: Tests on ${{ matrix.os }}, ${{ matrix.versions }} torch
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        versions: [lowest, newest]
        include:
          - { versions: lowest, python: "3.10", torch: "torch==2.7.0" }
          - { versions: newest, python: "3.13", torch: "torch" }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # The Windows runner has MinGW-w64's GCC on its path.
      - run: python -m pip install "${{ matrix.torch }}" -e ".[test]"
      - run: python -m pytest -q -n 2 --dist loadfile
