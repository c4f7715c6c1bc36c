name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: python -m pip install -e ".[dev]"
      # These are the steps of `make test`, whose paths do not suit Windows.
      - name: Lint, check the types and build the manual
        if: runner.os == 'Linux'
        run: |
          ruff check .
          ruff format --check .
          mypy
          lint-imports
          mkdocs build --strict
      - run: pytest --numprocesses auto --maxprocesses 4 --dist worksteal
        env:
          OMP_NUM_THREADS: "1"
