# Every target sets up what it needs in .venv. It takes Rust, Python 3.11 or later, and make.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PYO3_PYTHON := $(BIN)/python
# AMD Quark looks for ninja there.
export PATH := $(BIN):$(PATH)
# pip compiles nothing, since most of what it installs is never imported. Without a cache of the rest,
# each process that a test starts would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE
SIMULATED := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto -p simulator --gpu

.PHONY: demo test test-gpu test-simulated test-libraries exhaustive opinfo reciprocals fuzz-graphs fuzz-parsers lint lint-arm format bench develop wheel

demo: develop
	$(BIN)/python -m benchmarks.demo

test: lint develop
	cargo test --locked
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto
	$(SIMULATED) tests/kernels/test_simulator.py tests/kernels/test_transposes.py tests/kernels/test_gpu_orders.py \
		tests/kernels/test_workloads.py::test_hard_values tests/kernels/test_rows.py::test_rows_of_every_width
	$(SIMULATED) --architecture 75 tests/kernels/test_workloads.py::test_hard_values

# The CUDA half of the suite. It fails where `make test` would skip it for want of a GPU.
test-gpu: develop
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --gpu $(ARGS)

# The part of that half which compares kernels with eager, with the kernels run on the CPU.
test-simulated: develop
	$(SIMULATED) $(ARGS) $(foreach suite,simulator transposes workloads rewrites random_graphs \
		reciprocals lookups rows edge_cases exhaustive functions gpu_orders,tests/*/test_$(suite).py)

# `qfuse.patch` with llm-compressor, HQQ and bitsandbytes.
test-libraries: .venv-libraries/installed
	env -u CONDA_PREFIX VIRTUAL_ENV=$(CURDIR)/.venv-libraries PYO3_PYTHON=$(CURDIR)/.venv-libraries/bin/python \
		.venv-libraries/bin/maturin develop --release --locked --features test-hooks
	.venv-libraries/bin/pytest tests/libraries/test_patch.py $(ARGS)
	.venv-libraries/bin/pytest tests/package/test_package.py -k patch.md

# The long forms of the checks in docs/testing.md.
exhaustive opinfo reciprocals: develop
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

# The compiler with its x86 code left out. It takes `rustup target add aarch64-unknown-linux-gnu`.
lint-arm:
	cargo clippy --locked --target aarch64-unknown-linux-gnu -p qfuse -p qfuse-aten -- --deny warnings

format: .venv/installed
	cargo fmt
	$(BIN)/ruff format

bench: develop
	$(BIN)/python -m benchmarks $(ARGS)

develop: .venv/installed
	env -u CONDA_PREFIX VIRTUAL_ENV=$(CURDIR)/.venv $(BIN)/maturin develop --release --locked --features test-hooks

wheel: .venv/installed
	$(BIN)/maturin build --release --locked --out dist

.venv/installed: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --requirement requirements-dev.txt
	touch $@

.venv-libraries/installed: requirements-libraries.txt
	test -x .venv-libraries/bin/python || $(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/python -m pip install --quiet --no-compile --requirement requirements-libraries.txt
	touch $@
