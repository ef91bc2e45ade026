PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/accelerate launch recipes/barlow.py

test: install
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml .python-version
	@$(PYTHON) -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null || { \
		echo "Python $(PYTHON_VERSION) is required: install it (uv python install $(PYTHON_VERSION)), or run make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; \
		exit 1; }
	@$(BIN)/python -V 2>/dev/null | grep -q ' $(PYTHON_VERSION)\.' || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
