# `make run` and `make test` need only Python 3.11 or later and a C compiler. Choose the Python with PYTHON=python3.12.
PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test lint samples setup

run: $(INSTALLED)
	$(BIN)/kgen build specs/
	$(BIN)/kgen bench

test: $(INSTALLED)
	$(BIN)/pytest -q -n $(WORKERS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

samples: $(INSTALLED)
	$(BIN)/python tools/samples.py
	$(BIN)/python tools/op_table.py

setup: $(INSTALLED)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("kgen needs Python 3.11 or later. Name one: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
