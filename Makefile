PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Users get a range of torch versions; development uses this one.
TORCH = torch==2.13.0
# The benchmarks have an environment of their own, because torchvision needs a torch that it was built for.
BENCH_TORCH = torch==2.14.1 torchvision==0.29.1 torchcodec nvidia-dali-cuda120
# Each file stays on one process, so that a module's fixture runs once.
JOBS ?= 2
PYTEST = $(BIN)/python -m pytest -q -rs -n $(JOBS) --dist loadfile

.PHONY: demo test test-slow test-all test-windows lint bench run-bench servers golden-mds

demo: $(VENV)/.has-demo
	$(BIN)/aioloader demo

test: $(VENV)/.has-dev servers
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.has-dev servers
	$(PYTEST) -m slow

# With every example of the property tests, and a resume after every batch.
test-all: $(VENV)/.has-dev servers
	HYPOTHESIS_PROFILE=full $(PYTEST)

test-windows:
	.ci/test-windows

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy aioloader
	$(BIN)/lint-imports --no-cache

bench:
	$(MAKE) VENV=$(VENV)/bench TORCH="$(BENCH_TORCH)" run-bench

# SPDL's decoder and torchcodec need a shared FFmpeg. Without one, the figures leave them out.
run-bench: $(VENV)/.has-bench $(VENV)/mds/streaming servers
	-test -d $(VENV)/ffmpeg || micromamba create -q -y -p $(abspath $(VENV))/ffmpeg -c conda-forge ffmpeg=8
	LD_LIBRARY_PATH=$(abspath $(VENV))/ffmpeg/lib $(BIN)/python -m bench $(ARGS)

golden-mds: $(VENV)/.has-bench $(VENV)/mds/streaming
	$(BIN)/python -m tests.golden.mds.make

# MDS's own reader and writer pin old versions of NumPy and transformers, so they get a folder of their own.
$(VENV)/mds/streaming: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $(VENV)/mds \
		mosaicml-streaming==0.13.0 brotli catalogue cramjam python-snappy zstd

# The tests that need a server which could not be fetched are skipped, and listed.
servers: | $(BIN)/pip
	-test -x $(VENV)/servers/bin/weed || micromamba create -q -y -p $(abspath $(VENV))/servers -c conda-forge seaweedfs=4.18
	-test -x $(VENV)/servers/bin/nginx || test -x /usr/sbin/nginx || command -v nginx \
		|| micromamba install -q -y -p $(abspath $(VENV))/servers -c conda-forge nginx

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) --editable ".[$*]"
	touch $@
