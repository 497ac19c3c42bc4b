# Every target sets up a virtual environment with what it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLER ?= $(BIN)/python -m pip install --no-compile
INSTALL := $(INSTALLER) --quiet --constraint constraints.txt --editable
# NumPy's idle threads would take the cores from the other workers.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# Packages are installed uncompiled, so without bytecode every child process of a test would compile JAX anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long lint docs experiments benchmark gpu

demo: $(VENV)/.base
	$(BIN)/qjax run demo --out runs/demo

test: $(VENV)/.test
	$(PYTEST) -m "not long" $(ARGS)

test-long: $(VENV)/.test
	$(PYTEST) -m long $(ARGS)

experiments: $(VENV)/.test $(VENV)/.bench
	PATH="$(abspath $(BIN)):$$PATH" experiments/all.sh

# On a GPU, JAX must leave memory for PyTorch and for child processes.
benchmark: $(VENV)/.bench
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python experiments/benchmark.py $(ARGS)

# This one installs nothing, so that it needs no network: PYTHON must have qjax's dependencies and JAX for the GPU.
gpu:
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTHON) -m tests.gpu.checks $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror qjax/native/source/* tests/native/*.cc
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site opens from site/index.html. Ruff, which lays out its signatures, must be on the PATH.
docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@
