# A tag vX.Y.Z publishes. A run started by hand only builds and tests. See CONTRIBUTING.md.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  sdist:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install build twine
      - run: python -m build --sdist
        env:
          SOMCAPS_REPOSITORY: ${{ github.server_url }}/${{ github.repository }}
      - run: python -m twine check --strict dist/*
      - name: Check that the tag names this version, as the README's links lead to it
        if: github.event_name == 'push'
        run: ls "dist/somcaps-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v6
        with:
          name: dist-source
          path: dist/*.tar.gz
          if-no-files-found: error

  wheels:
    name: Wheel on ${{ matrix.os }}
    needs: sdist
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: dist-source
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install cibuildwheel==4.4.0
      # From the sdist, which proves it whole and hands on the README with its full links.
      - run: python -m cibuildwheel --output-dir dist somcaps-*.tar.gz
        shell: bash
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error

  publish:
    if: github.event_name == 'push'
    needs: [ci, wheels]
    runs-on: ubuntu-latest
    timeout-minutes: 10
    environment: pypi
    permissions:
      id-token: write # trusted publishing, in place of a stored token
    steps:
      - uses: actions/download-artifact@v6
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
