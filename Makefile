# Needs a C++ compiler, make and Python 3.11 or newer; installs the rest, and says so first.
PYTHON ?= python3
VENV ?= .venv
# A release such as 2.11. By default it is the active environment's PyTorch, or else the newest.
PYTORCH :=
JOBS ?= $(shell nproc)
# Tests spend much of their time waiting, so more of them run at once than there are cores.
TEST_JOBS ?= $(shell echo $$(($(JOBS) + 2)))
BIN := $(abspath $(VENV))/bin
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/stretto-dev
CLIENTS := $(CACHE)/clients/bin
RUN := PATH="$(BIN):$$PATH"

# ccache sees only relative paths, so all checkouts share their objects. The Python package is built
# by the same compiler and as deep in the tree as build/core, so it gets the objects of that build.
CCACHE = $(shell command -v ccache)
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
ifeq ($(origin CXX),default)
CXX := c++
endif
export CXX
export MYPY_CACHE_DIR ?= $(CACHE)/mypy

PACKAGE_FILES := CMakeLists.txt pyproject.toml \
	$(shell find cmake include src python -not -path '*/__pycache__*')

# $(call configure,FOLDER,CMAKE OPTIONS)
define configure
	@$(PYTHON) tools/environment.py system libhwy-dev rapidjson-dev libgmock-dev libopenmpi-dev libucx-dev
	@$(RUN) cmake -S . -B build/$(1) -G Ninja -DSTRETTO_TESTS=ON --log-level=WARNING \
		-DCMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) $(2)
endef
# $(call build,FOLDER,CMAKE OPTIONS,TARGETS)
define build
	$(call configure,$(1),$(2))
	@$(RUN) cmake --build build/$(1) -j $(JOBS) $(if $(3),--target $(3))
endef
CTEST = $(RUN) ctest -j $(JOBS) --output-on-failure --no-tests=error --progress --test-dir
TEST_PROGRAMS := stretto_tests stretto_properties stretto_kernel_runs
SANITIZED := -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -g1 -D_GLIBCXX_ASSERTIONS"
# Older sanitizer runtimes cannot cope with the address randomisation of newer kernels.
FIXED_ADDRESSES := $(shell setarch -R true 2>/dev/null && echo setarch -R)

.PHONY: help demo test test-cpp test-python test-releases sanitize-threads sanitize-memory lint \
	standalone format soak fuzz mutants model-check test-arm compat wheel test-wheel offline gpu-check bench pictures \
	install core clients clean always
.NOTPARALLEL:

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 18

unexport TEXT
demo: export DEMO_TEXT := $(value TEXT)
demo: install  ## Train a small transformer on Gloo and on Stretto; TEXT=FILE names the text
	@$(BIN)/python examples/demo.py $${DEMO_TEXT:+-- "$$DEMO_TEXT"}

test: test-cpp test-python  ## Run every test

test-cpp: core
	@$(CTEST) build/core

test-python: core install
	@$(PYTHON) tools/environment.py system iproute2 nftables openmpi-bin chromium
	@$(RUN) python -m pytest -n $(TEST_JOBS) --dist worksteal $(PYTEST)

test-releases:  ## The Python tests on each supported release of PyTorch (5 GB each)
	@failed=; for release in $$($(PYTHON) tools/environment.py releases); do \
		echo "PyTorch $$release"; \
		$(MAKE) --no-print-directory test-python PYTORCH=$$release || failed="$$failed $$release"; \
	done; \
	test -z "$$failed" || { echo "The tests failed on PyTorch$$failed"; exit 1; }

sanitize-threads: $(VENV)/ready  ## The C++ tests under ThreadSanitizer
	$(call build,tsan,$(SANITIZED) -DSTRETTO_SANITIZE=thread,$(TEST_PROGRAMS))
	@$(FIXED_ADDRESSES) env $(CTEST) build/tsan

sanitize-memory: $(VENV)/ready  ## The C++ tests under AddressSanitizer and UBSan
	$(call build,asan,$(SANITIZED) -DSTRETTO_SANITIZE="address;undefined",$(TEST_PROGRAMS))
	@$(FIXED_ADDRESSES) env $(CTEST) build/asan

lint: core install  ## Formatting, linters, types, layering and the public surface
	@$(RUN) python tools/lint.py

standalone: $(VENV)/ready  ## Compile every source file and every header by itself; FILES= names some
	$(call configure,core)
	@CXX="$(CCACHE) $(CXX)" $(BIN)/python tools/standalone.py $(FILES)

format: $(VENV)/ready  ## Reformat all code
	@$(RUN) python tools/lint.py --fix

soak: core  ## 10 million random calls and 1,000 kills
	@build/core/tests/stretto_soak 10000000 1000 $(SEED)

fuzz: $(VENV)/ready  ## libFuzzer on the readers of traces and schedules; SECONDS=N for each
	@$(PYTHON) tools/environment.py system clang-16 libclang-rt-16-dev
	$(call build,fuzz,$(SANITIZED) -DCMAKE_CXX_COMPILER=clang++-16 \
		-DSTRETTO_SANITIZE="fuzzer-no-link;address;undefined",fuzz_record fuzz_pytorch fuzz_schedule)
	@$(FIXED_ADDRESSES) $(BIN)/python tools/fuzz.py build/fuzz $(or $(SECONDS),60)

mutants: install  ## Show that the tests catch a weakened protocol, or a missing stream wait
	@$(RUN) python tools/device_mutants.py
	@$(PYTHON) tools/environment.py system libhwy-dev rapidjson-dev libgmock-dev
	@$(FIXED_ADDRESSES) env $(RUN) CMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) python tools/mutants.py

model-check:  ## Check with Spin that the survivors of a death agree
	@$(PYTHON) tools/environment.py system spin
	@$(PYTHON) tools/model_check.py

test-arm: $(VENV)/ready  ## The C++ tests for aarch64, under qemu
	@$(PYTHON) tools/environment.py system crossbuild-essential-arm64 qemu-user
	$(call build,arm,--toolchain cmake/aarch64.cmake,$(TEST_PROGRAMS))
	@$(CTEST) build/arm

compat: install clients  ## PyTorch's own tests, other people's libraries, and a fresh clone
	@$(CLIENTS)/python -m pytest -s tests/compat/test_pytorch.py tests/compat/test_libraries.py
	@$(RUN) python -m pytest -s tests/compat/test_pytorch.py tests/compat/test_first_hour.py

wheel: $(VENV)/ready  ## A manylinux wheel in dist, with adapters for the three newest PyTorch releases
	@$(PYTHON) tools/environment.py system libhwy-dev rapidjson-dev
	@CMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) $(RUN) python tools/build_wheel.py dist

test-wheel: wheel  ## Install that wheel outside the checkout, and use it with no compiler
	@$(RUN) python -m pytest -s tests/compat/test_wheel.py

offline:  ## Copy the headers that gpu-check needs to build/offline, for a machine with no network
	@$(PYTHON) tools/environment.py system libhwy-dev rapidjson-dev
	@mkdir -p build/offline && cp -r /usr/include/hwy /usr/include/rapidjson build/offline

gpu-check: export CMAKE_INCLUDE_PATH := $(CURDIR)/build/offline:$(CMAKE_INCLUDE_PATH)
gpu-check:  ## The CUDA code on a real GPU. It uses this Python's PyTorch, and downloads nothing
	@CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PYTHON) tools/gpu_check.py $(or $(LOGS),build/gpu/logs)

bench: core install clients  ## Every benchmark; the results go to build/bench
	@$(PYTHON) tools/environment.py system iproute2 nftables
	@mkdir -p build/bench
	@$(RUN) python benchmarks/native.py build/core/benchmarks --json build/bench/native.json
	@$(RUN) python benchmarks/plot.py build/bench/native.json build/bench/all_reduce.svg
	@build/core/benchmarks/bench_scaling
	@for name in overhead watch fused steps memory faults deaths pipelines models hosts hosts_pytorch; do $(RUN) python benchmarks/$$name.py || exit; done
	@$(RUN) python benchmarks/hosts_native.py build/core/benchmarks
	@build/core/benchmarks/bench_many_hosts
	@$(RUN) python benchmarks/traces.py build/core/benchmarks
	@$(CLIENTS)/python benchmarks/embeddings.py
	@$(CLIENTS)/python benchmarks/recovery.py
	@PATH="$(CLIENTS):$$PATH" python benchmarks/serving.py

pictures: install  ## The pictures of the report and of a schedule in docs
	@$(PYTHON) tools/environment.py system chromium
	@$(RUN) python tools/pictures.py

install: $(VENV)/installed  ## Install the package into .venv
	@CXX="$(CCACHE) $(CXX)" $(BIN)/python -c "import stretto._adapter as adapter; adapter.load()"

clients: $(VENV)/ready
	@$(RUN) python tools/environment.py clients

core: $(VENV)/ready
	$(call build,core)

clean:
	rm -rf build $(VENV)

$(VENV)/installed: $(VENV)/ready $(PACKAGE_FILES)
	@$(PYTHON) tools/environment.py system libhwy-dev rapidjson-dev
	@echo "Building Stretto into $(VENV)"
	@rm -rf $(VENV)/dist
	@CMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) $(RUN) python -m build --wheel --no-isolation \
		--outdir $(VENV)/dist -Cbuild-dir=$(VENV)/build -Ccmake.args=--log-level=WARNING
	@$(BIN)/python -m pip install -q --no-deps --force-reinstall $(VENV)/dist/*.whl
	@touch $@

$(VENV)/ready: always
	@$(PYTHON) tools/environment.py system ccache
	@$(PYTHON) tools/environment.py python $(VENV) $(PYTORCH)
