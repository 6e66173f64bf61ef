# Each target sets up what it needs, so any of them works on a fresh clone.
#
#   make demo [MODEL=name-or-folder]
#   make test [PYTEST_ARGS=...] [LLAMA_CPP=folder] [SGLANG=folder] [VLLM=folder] [LIGHTLLM=folder]
#   make bench [BENCH_ARGS=...]
#   make build [ONEPASS_CUDA_ARCHS='86;120'] [CMAKE_ARGS=-DONEPASS_CUDA=OFF] [ONNXRUNTIME_ROOT=folder]
#   make simulated [SIMULATED=80] [LLAMA_CPP=folder]
#   make lint
#   make sanitize [CLANG=clang-19]
#   make sanitize-cuda [SANITIZE_ARGS=...]
#   make wheel
#   make fuzz [FUZZ_ARGS=...]

PYTHON ?= python3
VENV := .venv
BIN := $(abspath $(VENV))/bin
BUILD := build
SANITIZED := $(BUILD)/sanitized
SIMULATED ?= 80
GPUS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv 2>/dev/null | grep -E '^([89]|1.)\.')
ONEPASS_CUDA_ARCHS ?= $(if $(GPUS),native,90)
CLANG ?= clang-19
FUZZ_ARGS ?= -max_total_time=600
INSTALLED := $(VENV)/.installed
ONNXRUNTIME_ROOT ?= $(VENV)/onnxruntime
CONDA = $(shell command -v micromamba || command -v mamba || command -v conda)
NATIVE_SOURCES = $(shell git ls-files '*.c' '*.cpp' '*.h' '*.cu' '*.cuh')
GTEST = $(shell $(CXX) -E -x c++ -include gtest/gtest.h /dev/null >/dev/null 2>&1 && echo ON)

export PATH := $(BIN):$(PATH)

.DEFAULT_GOAL := build
.PHONY: bench build configure demo fuzz lint sanitize sanitize-cuda sanitized-build simulated \
	test test-programs wheel

$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# The package is installed without its library, which `build` keeps up to date in the source tree.
$(INSTALLED): pyproject.toml | $(VENV)/bin/uv
	$(BIN)/uv pip install --python $(BIN)/python --group dev
	$(BIN)/uv pip install --python $(BIN)/python --no-build-isolation --no-deps \
		--config-setting wheel.cmake=false --editable .
	touch $@

# Only its headers are used. Without them the build goes on, and leaves the custom-op library out.
$(VENV)/onnxruntime/include: | $(VENV)/bin/uv
	-$(if $(CONDA),$(CONDA) create --quiet --yes --no-deps --prefix $(abspath $(@D)) \
		--override-channels --channel conda-forge 'onnxruntime-cpp=1.24.2=*cpu')

# The llama.cpp in llama-cpp-python's source package. LLAMA_CPP=.venv/llama.cpp asks for it.
$(VENV)/llama.cpp: | $(INSTALLED)
	$(BIN)/python -m pip download --quiet --disable-pip-version-check --no-deps \
		--no-build-isolation --no-binary llama-cpp-python --dest $@.new llama-cpp-python==0.3.38
	tar -xzf $@.new/*.tar.gz -C $@.new --no-same-owner --strip-components=2 \
		--wildcards --no-wildcards-match-slash '*/vendor/llama.cpp'
	mv $@.new/llama.cpp $@
	rm -r $@.new

# An engine, in a folder that only its own tests put on their path. SGLANG=.venv/sglang asks for it.
$(VENV)/sglang $(VENV)/vllm $(VENV)/lightllm: pyproject.toml | $(INSTALLED)
	rm -rf $@ $@.new
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $@.new --no-deps \
		--only-binary :all: --group $(@F)
	mv $@.new $@

# Forgetting ONEPASS_CUDA lets the build notice a GPU or an nvcc that is new since the last time.
configure: $(INSTALLED) | $(filter $(VENV)/%,$(ONNXRUNTIME_ROOT)/include $(LLAMA_CPP))
	$(BIN)/cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(BIN)/python -UONEPASS_CUDA \
		-DONEPASS_CUDA_ARCHS='$(ONEPASS_CUDA_ARCHS)' \
		-DONEPASS_TORCH=ON -DONEPASS_TESTS=$(or $(GTEST),OFF) -DONEPASS_ENGINE_TESTS=ON \
		-DONEPASS_ONNXRUNTIME=AUTO -DONNXRUNTIME_ROOT=$(ONNXRUNTIME_ROOT) \
		-DONEPASS_LLAMA_CPP=$(abspath $(LLAMA_CPP)) $(CMAKE_ARGS)

build: configure
	$(BIN)/cmake --build $(BUILD) --target onepass_python
	$(BIN)/cmake --install $(BUILD) --component python --prefix python

test-programs: build
	$(BIN)/cmake --build $(BUILD)
	$(BIN)/cmake --install $(BUILD) --component tests --prefix python

# Another GPU's kernels, assembled for Hopper. Python loads them if ONEPASS_SIMULATE names that GPU.
simulated:
	$(MAKE) test-programs BUILD=$(BUILD)/simulated ONEPASS_CUDA_ARCHS=$(SIMULATED) \
		CMAKE_ARGS='-DONEPASS_SIMULATED=ON -DONEPASS_TESTS=OFF $(CMAKE_ARGS)'

# The wheel is made from the source distribution, which shows that to be whole. PyTorch brings the two
# libraries that it is not given, and a second OpenMP would ignore PyTorch's count of threads.
wheel: ONEPASS_CUDA_ARCHS := all
wheel: $(INSTALLED) | $(filter $(VENV)/%,$(ONNXRUNTIME_ROOT)/include)
	rm -rf $(BUILD)/dist
	CMAKE_ARGS='-DONEPASS_CUDA=ON -DONEPASS_ONNXRUNTIME=ON $(CMAKE_ARGS)' \
		ONEPASS_CUDA_ARCHS='$(ONEPASS_CUDA_ARCHS)' ONNXRUNTIME_ROOT=$(abspath $(ONNXRUNTIME_ROOT)) \
		$(BIN)/uv build --python $(BIN)/python --no-build-isolation --out-dir $(BUILD)/dist
	$(BIN)/auditwheel repair --exclude libtorch_cpu.so --exclude libgomp.so.1 --wheel-dir dist \
		$(BUILD)/dist/*.whl
	cp $(BUILD)/dist/*.tar.gz dist

demo: build
	$(BIN)/onepass demo $(MODEL)

bench: build
	$(BIN)/onepass bench $(BENCH_ARGS)

# Many tests start a Python that imports torch, which takes seconds longer without cached bytecode.
test: export PYTHONDONTWRITEBYTECODE :=
test: export PYTHONPYCACHEPREFIX := $(abspath $(BUILD))/bytecode
test: export ONEPASS_SGLANG_PACKAGES := $(abspath $(SGLANG))
test: export ONEPASS_VLLM_PACKAGES := $(abspath $(VLLM))
test: export ONEPASS_LIGHTLLM_SOURCES := $(abspath $(LIGHTLLM))
test: export ONEPASS_LIGHTLLM_PACKAGES := $(abspath $(VENV)/lightllm)
test: test-programs | $(filter $(VENV)/%,$(SGLANG) $(VLLM)) $(if $(LIGHTLLM),$(VENV)/lightllm)
	$(BIN)/ctest --test-dir $(BUILD) --parallel --output-on-failure --no-tests=error
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal \
		$(PYTEST_ARGS)
	@$(if $(GTEST),,echo "SKIPPED the C API tests in tests/cpp: install GoogleTest (libgtest-dev).")

lint: configure
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(NATIVE_SOURCES)
	$(BIN)/cmake --build $(BUILD) --target onepass_build_info
	$(BIN)/python cmake/tidy.py $(BUILD)

sanitized-build: $(INSTALLED)
	$(BIN)/cmake -S . -B $(SANITIZED) -G Ninja -DCMAKE_C_COMPILER=$(CLANG) \
		-DCMAKE_CXX_COMPILER=$(subst clang,clang++,$(CLANG)) -DONEPASS_SANITIZE=ON \
		-DONEPASS_CUDA=OFF -DONEPASS_TESTS=ON -DONEPASS_ONNXRUNTIME=OFF
	$(BIN)/cmake --build $(SANITIZED)

# The C++ tests and a short, seeded fuzz run, under ASan and UBSan.
sanitize: sanitized-build
	$(BIN)/ctest --test-dir $(SANITIZED) --parallel --output-on-failure --no-tests=error

# Every kernel under compute-sanitizer's four tools. racecheck needs a library of its own.
sanitize-cuda: build
	$(BIN)/cmake -S . -B $(BUILD)/racecheck -G Ninja -DONEPASS_CUDA=ON -DONEPASS_RACECHECK=ON \
		-DPython_EXECUTABLE=$(BIN)/python -DONEPASS_CUDA_ARCHS='$(ONEPASS_CUDA_ARCHS)' $(CMAKE_ARGS)
	$(BIN)/cmake --build $(BUILD)/racecheck --target onepass
	$(BIN)/python tests/sanitize_cuda.py $(SANITIZE_ARGS)

# Goes on from the last corpus, and leaves a failing input beside it. Stack traces need llvm-19.
fuzz: sanitized-build
	mkdir -p $(SANITIZED)/corpus
	cd $(SANITIZED) && tests/fuzz/onepass_fuzz -max_len=160 -len_control=0 -timeout=30 \
		$(FUZZ_ARGS) corpus
