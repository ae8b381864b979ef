# Every target does its own set-up, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
JOBS := $(shell getconf _NPROCESSORS_ONLN)
EXTRAS := llm,valkey,disco
CXX_FILES = $(shell find cpp tests benchmarks examples -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
# All but the tests that run other programs: compilers, emulators, workers.
SANITIZE_ARGS ?= $(addprefix --ignore=tests/,cuda disco kernels)
THREAD_TESTS := tests/cache tests/hand_off
CLANG ?= clang++
FUZZ_SECONDS ?= 600
comma := ,
TIDY_FILES ?= $(shell find cpp -name '*.cc')

export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
endif

.PHONY: bench build demo test sanitize sanitize-memory sanitize-threads fuzz lint format clean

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
		build/fuzz/corpus tests/snapshots/v1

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
