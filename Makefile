# Every target does its own set-up, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
JOBS := $(shell getconf _NPROCESSORS_ONLN)
EXTRAS := llm,valkey,disco
CXX_FILES = $(shell find cpp tests benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
TIDY_FILES ?= $(shell find cpp -name '*.cc')

export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
endif

.PHONY: bench build demo test lint format clean

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group build --group test --group lint
	touch $@

build: $(VENV)/.ready
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[$(EXTRAS)]' \
		-Cbuild-dir=build/dev -Ccmake.define.KVFFI_WERROR=ON -Cinstall.strip=false

demo: build
	$(BIN)/kvffi generate "What is a KV cache in a language model? Answer briefly."

test: build
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# Apart from the rest, because tvm_ffi imports PyTorch wherever it finds it, which is slow.
bench:
	test -d .venv-bench || $(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet 'pip>=25.1'
	.venv-bench/bin/python -m pip install --quiet --group build
	PATH="$(CURDIR)/.venv-bench/bin:$$PATH" pip install --quiet --no-build-isolation \
		--editable '.[bench]' -Cbuild-dir=build/bench
	.venv-bench/bin/python benchmarks/attention.py $(BENCH_ARGS)

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	printf '%s\n' $(TIDY_FILES) | xargs -n 1 -P $(JOBS) $(BIN)/clang-tidy --quiet -p build/dev

format: $(VENV)/.ready
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build dist $(VENV) .venv-bench
