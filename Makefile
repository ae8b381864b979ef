# Every target does its own set-up. The library is built in build/ and copied beside the Python
# files, where each of the virtual environments finds it.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
JOBS := $(shell getconf _NPROCESSORS_ONLN)
CXX_FILES = $(shell find cpp tests benchmarks examples -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
PYTEST := -m pytest --numprocesses $(JOBS) --dist worksteal
# All but the tests that run other programs: compilers, emulators, workers.
SANITIZE_ARGS ?= -m "not slow" $(addprefix --ignore=tests/,cuda disco kernels)
TORCH_TESTS := tests/hugging_face tests/llm/test_files.py tests/test_arrays.py tests/test_examples.py \
	tests/test_docs.py tests/compatibility/test_releases.py -k "torch or hugging_face"
# Each test process has a core. A second thread of PyTorch would spin on another's.
WITH_TORCH := KVFFI_TEST_TORCH=1 OMP_NUM_THREADS=1
CLANG ?= clang++
FUZZ_SECONDS ?= 600
STRESS_SECONDS ?= 1200
comma := ,

export PATH := $(BIN):$(PATH)
# pip compiles no Python here. What gets imported is compiled then, and kept.
unexport PYTHONDONTWRITEBYTECODE
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
endif

.PHONY: bench build clean demo format fuzz gpu-bundle gpu-code gpu-report lint release-check \
	sanitize sanitize-memory sanitize-threads stress test test-all test-families test-installs \
	test-oldest test-torch wheel

# $(call install,venv,extras,more for pip) installs the Python files alone, in place.
install = $(1)/bin/python -m pip install --quiet --no-compile -Cwheel.cmake=false --editable '.[$(2)]' $(3)
# $(call create,venv) makes an environment whose pip knows dependency groups.
create = $(PYTHON) -m venv $(1) && $(1)/bin/python -m pip install --quiet 'pip>=25.1'
# $(call compile,name,CMake options) builds the library in build/name.
compile = cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python $(2) \
	&& cmake --build build/$(1)

.venv/.demo: pyproject.toml
	$(call create,.venv)
	$(call install,.venv,llm,--group build)
	touch $@

.venv/.ready: .venv/.demo
	$(call install,.venv,llm$(comma)valkey$(comma)disco,--group test --group lint)
	touch $@

# PyTorch stays out of .venv, because tvm_ffi imports it wherever it finds it, which is slow.
.venv-torch/.ready: pyproject.toml
	$(call create,$(@D))
	$(call install,$(@D),llm$(comma)valkey$(comma)serve,--group test torch==2.13.0 peft)
	touch $@

.venv-oldest/.ready: pyproject.toml
	$(call create,$(@D))
	$(call install,$(@D),llm$(comma)valkey$(comma)disco,--group test --group oldest)
	touch $@

.venv-oldest-torch/.ready: pyproject.toml
	$(call create,$(@D))
	$(call install,$(@D),llm$(comma)valkey$(comma)transformers,--group test --group oldest-torch peft)
	touch $@

.venv-oldest-serve/.ready: pyproject.toml
	$(call create,$(@D))
	$(call install,$(@D),serve,--group test --group oldest-serve)
	touch $@

.venv-bench/.ready: pyproject.toml
	$(call create,$(@D))
	$(call install,$(@D),bench$(comma)llm$(comma)valkey$(comma)disco$(comma)serve)
	$(@D)/bin/python -m pip install --quiet --no-deps zentorch==2.13.0.2 deprecated wrapt
	touch $@

build: .venv/.ready
	$(call compile,dev,-DCMAKE_BUILD_TYPE=Release -DKVFFI_WERROR=ON)
	cmake --install build/dev --prefix python/kvffi

demo: .venv/.demo
	KVFFI_CUDA=OFF $(call compile,demo,-DCMAKE_BUILD_TYPE=Release -DKVFFI_QUICK=ON)
	cmake --install build/demo --prefix python/kvffi
	$(BIN)/kvffi generate "What is a KV cache in a language model? Answer briefly."

wheel:
	PYTHON=$(PYTHON) .ci/wheel

test: build
	$(BIN)/python $(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-all: build
	$(BIN)/python $(PYTEST) -m "not families" $(PYTEST_ARGS)

test-torch: build .venv-torch/.ready
	$(WITH_TORCH) .venv-torch/bin/python $(PYTEST) -m "not families" $(TORCH_TESTS)

test-families: build .venv-torch/.ready
	$(WITH_TORCH) .venv-torch/bin/python $(PYTEST) -rP -m families

test-oldest: build .venv-oldest/.ready .venv-oldest-torch/.ready .venv-oldest-serve/.ready
	.venv-oldest/bin/python $(PYTEST) -m "not slow"
	$(WITH_TORCH) .venv-oldest-torch/bin/python $(PYTEST) -m "not families" $(TORCH_TESTS)
	$(WITH_TORCH) .venv-oldest-serve/bin/python -m pytest tests/hugging_face/test_serve.py

test-installs: wheel
	PYTHON=$(PYTHON) tests/install.sh

release-check: gpu-code sanitize test-oldest test-families test-installs

bench: build .venv-bench/.ready
	.venv-bench/bin/python benchmarks/attention.py $(BENCH_ARGS)

gpu-code: build
	$(BIN)/python -m pip install --quiet --group disassemble
	$(BIN)/python tests/cuda/compiled_code.py build/dev/libkvffi.so

gpu-report: build .venv-torch/.ready
	.venv-torch/bin/python benchmarks/gpu_report.py --out build/gpu-report $(GPU_ARGS)

gpu-bundle: build
	$(BIN)/python benchmarks/gpu_bundle.py $(GPU_ARGS)

stress: build
	PYTHONPATH=tests $(BIN)/python -m stress.load $(STRESS_SECONDS)

# $(call sanitized,name,sanitizers,more CMake options) builds the library in build/name.
sanitized = KVFFI_CUDA=OFF $(call compile,$(1),-DKVFFI_SANITIZE=$(2) $(3))
# $(call under,name,runtime) runs pytest on it. Python itself is not built with a sanitizer.
under = KVFFI_LIBRARY=build/$(1)/libkvffi.so ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1" \
	LD_PRELOAD="$$($(CXX) -print-file-name=$(2)) $$($(CXX) -print-file-name=libstdc++.so)" \
	setarch -R $(BIN)/python -m pytest -q --capture=sys --numprocesses $(JOBS)

sanitize: sanitize-memory sanitize-threads

sanitize-memory: build
	$(call sanitized,address,address$(comma)undefined)
	$(call under,address,libasan.so) $(SANITIZE_ARGS)

sanitize-threads: build
	$(call sanitized,thread,thread,-DKVFFI_QUICK=ON)
	$(call under,thread,libtsan.so) -m threads

# Needs clang and its libFuzzer.
fuzz: build
	$(call sanitized,fuzz,fuzzer-no-link$(comma)address$(comma)undefined,-DCMAKE_CXX_COMPILER=$(CLANG) -DKVFFI_QUICK=ON)
	mkdir -p build/fuzz/corpus
	build/fuzz/fuzz_snapshots -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/fuzz/ \
		build/fuzz/corpus $(addprefix tests/compatibility/,v1/snapshots v2 v3 rotated)

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/run-clang-tidy.py -quiet -j $(JOBS) -p build/dev '\.(cc|cxx)$$'

format: .venv/.ready
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build dist .venv .venv-* python/kvffi/lib
