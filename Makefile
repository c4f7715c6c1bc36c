PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test

demo: .venv/installed
	$(BIN)/pvlight demo demo

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

# With a fixed threshold, glibc gives the tests' large arrays back to the system when they are freed.
test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict
	OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=1048576 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "pvlight needs Python 3.11 or later. Name one: make demo PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/installed
