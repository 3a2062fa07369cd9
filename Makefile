# Every target sets up what it needs in .venv. It takes Rust, Python 3.11 or later, and make.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PYO3_PYTHON := $(BIN)/python
# AMD Quark looks for ninja there.
export PATH := $(BIN):$(PATH)
# pip compiles nothing, since most of what it installs is never imported. Without a cache of the rest,
# each process that a test starts would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE
# The oldest release of PyTorch that pyproject.toml allows.
OLDEST := $(shell sed -n 's/^dependencies = ."torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)
SIMULATED := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto -p simulator --gpu

.PHONY: demo test test-gpu test-simulated test-libraries test-oldest test-arm exhaustive layouts opinfo random_graphs reciprocals sums workloads fuzz-graphs fuzz-parsers lint format bench develop wheel dist

demo: develop
	$(BIN)/python -m benchmarks.demo

test: lint develop
	cargo test --locked
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto
	$(SIMULATED) tests/kernels/test_simulator.py tests/kernels/test_transposes.py tests/kernels/test_gpu_orders.py \
		tests/kernels/test_products.py tests/kernels/test_clusters.py \
		tests/kernels/test_workloads.py::test_hard_values tests/kernels/test_rows.py::test_rows_of_every_width
	$(SIMULATED) --architecture 75 tests/kernels/test_workloads.py::test_hard_values

# The CUDA half of the suite. It fails where `make test` would skip it for want of a GPU.
test-gpu: develop
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --gpu $(ARGS)

# The part of that half which compares kernels with eager, with the kernels run on the CPU.
test-simulated: develop
	$(SIMULATED) $(ARGS) $(foreach suite,simulator transposes workloads rewrites random_graphs \
		reciprocals lookups rows edge_cases exhaustive functions gpu_orders layouts steps products clusters,tests/*/test_$(suite).py)

# `qfuse.patch` with llm-compressor, HQQ and bitsandbytes.
test-libraries: .venv-libraries/installed
	env -u CONDA_PREFIX VIRTUAL_ENV=$(CURDIR)/.venv-libraries PYO3_PYTHON=$(CURDIR)/.venv-libraries/bin/python \
		.venv-libraries/bin/maturin develop --release --locked --features test-hooks
	.venv-libraries/bin/pytest tests/libraries/test_patch.py $(ARGS)
	.venv-libraries/bin/pytest tests/package/test_package.py -k patch.md

# The Python suite on the oldest PyTorch, with none of the other libraries.
test-oldest: .venv-oldest/installed
	env -u CONDA_PREFIX VIRTUAL_ENV=$(CURDIR)/.venv-oldest PYO3_PYTHON=$(CURDIR)/.venv-oldest/bin/python \
		.venv-oldest/bin/maturin develop --release --locked --features test-hooks
	OMP_WAIT_POLICY=passive .venv-oldest/bin/pytest --numprocesses auto $(ARGS)

# The conformance suite for the aarch64 wheel that `make dist` has built. It takes Debian's qemu-user.
ARM_SUITES ?= tests/pytorch/test_probes.py tests/definitions/test_fake_quantize.py \
	$(foreach suite,edge_cases opinfo exhaustive,tests/*/test_$(suite).py) \
	tests/kernels/test_workloads.py::test_hard_values \
	'tests/kernels/test_nvrtc.py::test_workloads[per_token_int8]'
test-arm: .venv/installed
	release/emulate $(OLDEST) --numprocesses auto $(ARM_SUITES) $(ARGS)

# The long forms of the checks in docs/testing.md.
exhaustive layouts opinfo random_graphs reciprocals sums workloads: develop
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --long tests/*/test_$@.py

fuzz-graphs: develop
	$(BIN)/python tests/support/fuzz.py $(ARGS)

fuzz-parsers:
	fuzz/run logs
	fuzz/run ir

lint: .venv/installed
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets --all-features -- --deny warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/ruff check --preview --select PLC2701 python
	PYTHONPATH=python $(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: .venv/installed
	cargo fmt
	$(BIN)/ruff format

bench: develop
	$(BIN)/python -m benchmarks $(ARGS)

develop: .venv/installed
	env -u CONDA_PREFIX VIRTUAL_ENV=$(CURDIR)/.venv $(BIN)/maturin develop --release --locked --features test-hooks

wheel: .venv/installed
	$(BIN)/maturin build --release --locked --out dist

# What a release consists of. It takes micromamba.
dist: .venv/installed
	$(BIN)/python -m pip install --quiet --requirement requirements-release.txt
	release/build
	release/try

.venv/installed: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --requirement requirements-dev.txt
	touch $@

.venv-libraries/installed: requirements-libraries.txt
	test -x .venv-libraries/bin/python || $(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/python -m pip install --quiet --no-compile --requirement requirements-libraries.txt
	touch $@

.venv-oldest/installed: pyproject.toml
	test -x .venv-oldest/bin/python || $(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --no-compile 'torch==$(OLDEST).*' \
		'maturin>=1.9.4,<2' numpy pytest pytest-xdist expecttest hypothesis
	touch $@
