# Each target makes what it needs in .venv. Pass flags to the training run as: make train ARGS="--epochs 1"
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
KERNELS := $(wildcard somcaps/ops/csrc/*)
# Installing compiles the kernels, so a change to them installs again.
INPUTS := pyproject.toml constraints.txt hatch_build.py somcaps/ops/toolchain.py $(KERNELS)

.PHONY: train test lint sanitize package integrations triton

train: .venv/.base
	$(BIN)/python -m somcaps train $(ARGS)

test: .venv/.test
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

# Needs GCC and Linux.
sanitize: .venv/.base
	$(BIN)/python -m tests.ops.sanitize

package: .venv/.dev
	bash .ci/check-package

# With Lightning and transformers installed, `make test` also runs the examples that use them.
integrations: .venv/.integrations

# With Triton installed, it also interprets and compiles the GPU kernels.
triton: .venv/.triton

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: $(INPUTS) | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/.test .venv/.integrations .venv/.triton: .venv/.%: $(INPUTS) | $(BIN)/python
	$(INSTALL) -e ".[$*]"
	touch $@

.venv/.dev: $(INPUTS) | $(BIN)/python
	$(INSTALL) -e ".[dev,plot]"
	touch $@
