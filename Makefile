PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test mypy pytest

# Compiling only the modules that are used, and keeping them, is quicker than having pip compile all.
unexport PYTHONDONTWRITEBYTECODE

demo: .venv/installed
	$(BIN)/pvlight demo demo

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict
	$(MAKE) --jobs 2 mypy pytest

mypy: .venv/installed-dev
	$(BIN)/mypy

# With a fixed threshold, glibc gives the tests' large arrays back to the system when they are freed.
# Even on two cores, a third process is of use while others wait for a browser or a server.
pytest: .venv/installed-dev
	OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=16777216 MALLOC_TRIM_THRESHOLD_=134217728 \
		$(BIN)/pytest --numprocesses 3 --dist worksteal

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "pvlight needs Python 3.11 or later. Name one: make demo PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e ".[dev]"
	touch $@ .venv/installed
