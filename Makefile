# Every target does its own set-up, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BUILD := build/dev
BIN := $(abspath $(VENV))/bin
JOBS := $(shell getconf _NPROCESSORS_ONLN)
EXTRAS := llm,valkey,disco
CXX_FILES = $(shell find cpp tests benchmarks examples -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
# All but the tests that run other programs: compilers, emulators, workers.
SANITIZE_ARGS ?= $(addprefix --ignore=tests/,cuda disco kernels)
THREAD_TESTS := tests/cache tests/hand_off tests/stress
CLANG ?= clang++
FUZZ_SECONDS ?= 600
STRESS_SECONDS ?= 1200
comma := ,
TIDY_FILES ?= $(shell find cpp -name '*.cc')

export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
endif

.PHONY: bench build demo gpu-report test test-oldest test-torch stress sanitize sanitize-memory sanitize-threads fuzz lint format clean

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group build --group test --group lint
	touch $@

build: $(VENV)/.ready
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[$(EXTRAS)]' $(PINS) \
		-Cbuild-dir=$(BUILD) -Ccmake.define.KVFFI_WERROR=ON -Cinstall.strip=false

demo: build
	$(BIN)/kvffi generate "What is a KV cache in a language model? Answer briefly."

test: build
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest BUILD=build/oldest \
		PINS="apache-tvm==0.26.0 numpy==2.2.5 tokenizers==0.22.1 transformers==5.0.0 beautifulsoup4==4.13.0"

# PyTorch stays out of .venv, because tvm_ffi imports it wherever it finds it, which is slow.
TORCH_ARGS ?= tests/hugging_face tests/test_arrays.py tests/test_examples.py tests/test_docs.py -k "torch or hugging_face" -m "not slow"
test-torch:
	KVFFI_TEST_TORCH=1 $(MAKE) test VENV=.venv-torch BUILD=build/torch EXTRAS=$(EXTRAS),transformers \
		PINS="torch==2.13.0 peft $(TRANSFORMERS)" PYTEST_ARGS='$(TORCH_ARGS)'

bench:
	$(MAKE) build VENV=.venv-bench BUILD=build/bench EXTRAS=bench
	.venv-bench/bin/python -m pip install --quiet --no-deps zentorch==2.13.0.2 deprecated wrapt
	.venv-bench/bin/python benchmarks/attention.py $(BENCH_ARGS)

gpu-report: build
	$(BIN)/python benchmarks/gpu_report.py

stress: build
	PYTHONPATH=tests $(BIN)/python -m stress.load $(STRESS_SECONDS)

# $(call sanitized,name,sanitizers,more CMake options) builds the library in build/name.
sanitized = KVFFI_CUDA=OFF cmake -S . -B build/$(1) -G Ninja --log-level=WARNING \
	-DPython_EXECUTABLE=$(BIN)/python -DKVFFI_SANITIZE=$(2) $(3) && cmake --build build/$(1)
# $(call under,name,runtime) runs pytest on it. Python itself is not built with a sanitizer.
under = KVFFI_LIBRARY=build/$(1)/libkvffi.so ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1" \
	LD_PRELOAD="$$($(CXX) -print-file-name=$(2)) $$($(CXX) -print-file-name=libstdc++.so)" \
	setarch -R $(BIN)/python -m pytest -q --capture=sys

sanitize: sanitize-memory sanitize-threads

sanitize-memory: build
	$(call sanitized,address,address$(comma)undefined)
	$(call under,address,libasan.so) $(SANITIZE_ARGS)

sanitize-threads: build
	$(call sanitized,thread,thread)
	$(call under,thread,libtsan.so) -m threads $(THREAD_TESTS)

# Needs clang and its libFuzzer.
fuzz: build
	$(call sanitized,fuzz,fuzzer-no-link$(comma)address$(comma)undefined,-DCMAKE_CXX_COMPILER=$(CLANG))
	mkdir -p build/fuzz/corpus
	build/fuzz/fuzz_snapshots -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/fuzz/ \
		build/fuzz/corpus tests/compatibility/v1/snapshots

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	printf '%s\n' $(TIDY_FILES) | xargs -n 1 -P $(JOBS) $(BIN)/clang-tidy --quiet -p $(BUILD)

format: $(VENV)/.ready
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build dist $(VENV) .venv-*
