# `make run` and `make test` need only Python 3.11 or later and a C compiler. Choose the Python with PYTHON=python3.12.
PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
INSTALLED := .venv/installed
RUNNABLE := .venv/runnable
CUDA12 := .venv/cuda12

.PHONY: run test test-slow test-cuda12 lint samples setup

run: $(RUNNABLE)
	$(BIN)/kgen build specs/
	$(BIN)/kgen bench

test: $(INSTALLED)
	$(BIN)/pytest -q -n $(WORKERS) -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n $(WORKERS) -m slow

# With the bindings and the NVRTC that PyTorch 2.10 brings.
test-cuda12: $(INSTALLED) $(CUDA12)/installed
	PYTHONPATH=$(abspath $(CUDA12)) KGEN_TEST_NVRTC=12.8 $(BIN)/pytest -q -n $(WORKERS) \
		tests/cuda/test_cuda_versions.py tests/cuda/test_cuda_streams.py tests/cuda/test_cuda_tiles.py \
		-k "versions or streams or each_architecture"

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
	$(PIP) --editable '.[dev]'
	touch $@ $(RUNNABLE)

# Some formats in specs/ take their codebooks from the package gguf.
$(RUNNABLE): pyproject.toml | $(BIN)/pip
	$(PIP) --no-compile --editable '.[gguf]'
	touch $@

$(CUDA12)/installed: | $(BIN)/pip
	$(PIP) --no-deps --upgrade --target $(CUDA12) cuda-bindings==12.9.4 nvidia-cuda-nvrtc-cu12==12.8.93
	touch $@
