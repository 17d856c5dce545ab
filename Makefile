# Each target makes what it needs in .venv. Pass flags to the training run as: make train ARGS="--epochs 1"
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
# A text file that is opened with no named encoding would be misread on Windows, so that fails its test.
PYTEST := PYTHONWARNDEFAULTENCODING=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile
KERNELS := $(wildcard somcaps/ops/csrc/*)
# Installing compiles the kernels, so a change to them installs again.
INPUTS := pyproject.toml constraints.txt hatch_build.py somcaps/ops/toolchain.py $(KERNELS)

# Each group of extras has a stamp, .venv/.GROUP.
GROUPS := base test dev docs integrations triton
EXTRAS_test := test
EXTRAS_dev := dev plot
EXTRAS_docs := docs
EXTRAS_integrations := integrations retrieval rechub
EXTRAS_triton := triton
STAMPS := $(GROUPS:%=.venv/.%)
comma := ,
# The checkout with the extras of some groups, as pip takes it: .[dev,plot]
with = .$(patsubst %,[%],$(subst $() ,$(comma),$(strip $(foreach group,$1,$(EXTRAS_$(group))))))

.PHONY: train test test-all test-oldest lint docs sanitize package integrations triton everything

train: .venv/.base
	$(BIN)/python -m somcaps train $(ARGS)

test: .venv/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test
	$(PYTEST) -m slow $(ARGS)

# The tests that use transformers, on the oldest release that the extra `pretrained` allows.
# pytest must not load plugins, since the newest huggingface_hub names one that the older lacks.
test-oldest: .venv/.test .venv/.oldest
	PYTHONPATH=.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -q \
		tests/test_loading.py tests/training/test_backbone.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

# The site goes to build/site.
docs: .venv/.docs
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Needs GCC and Linux.
sanitize: .venv/.base
	$(BIN)/python -m tests.ops.sanitize

package: .venv/.dev
	bash .ci/check-package $(ARGS)

# With Lightning, FAISS and torch-rechub installed, `make test` also runs what uses them.
integrations: .venv/.integrations

# With Triton installed, it also interprets and compiles the GPU kernels.
triton: .venv/.triton

# Every group in one install, which compiles the kernels once.
everything: .venv/.everything

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(STAMPS): .venv/.%: $(INPUTS) | $(BIN)/python
	$(INSTALL) -e "$(call with,$*)"
	touch $@ .venv/.base

# Without hub-kernels, it would import the newest release's `kernels` package, and fail.
.venv/.oldest: Makefile | $(BIN)/python
	$(INSTALL) --upgrade --no-compile --target .venv/oldest "transformers[hub-kernels]==5.0.0"
	touch $@

.venv/.everything: $(INPUTS) | $(BIN)/python
	$(INSTALL) -e "$(call with,$(GROUPS))"
	touch $@ $(STAMPS)
