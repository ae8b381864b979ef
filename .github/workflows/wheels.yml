# Builds the wheel and the sdist for a tag, and tests the wheel. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: PATH="$(dirname "$MAMBA_EXE"):$PATH" make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  test:
    needs: build
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: sudo apt-get update && sudo apt-get install --yes redis-server
      - run: python -m pip install --upgrade pip
      - run: python -m pip install --group test "$(echo dist/*.whl)[llm,valkey,disco]"
      - run: python -m pytest --numprocesses auto -m "not slow"
