PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Users get a range of torch versions; development and the published figures use this one.
TORCH = torch==2.13.0

.PHONY: demo test lint bench

demo: $(VENV)/.has-demo
	$(BIN)/aioloader demo

test: $(VENV)/.has-dev
	$(BIN)/python -m pytest -q -rs

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m bench

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) --editable ".[$*]"
	touch $@
