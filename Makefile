PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/tsne.installed
	$(BIN)/python examples/tsne/tsne.py tsne.png

test: .venv/dev.installed
	$(BIN)/python -m pytest -n auto

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/tsne.installed .venv-peers/installed
	$(BIN)/python -m benchmarks --peers .venv-peers/bin/python $(ARGS)
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.elementwise
	$(BIN)/python -m benchmarks.providers

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/tsne.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[tsne]"
	touch $@

.venv/dev.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[tsne,dev]"
	touch $@

# The peers have their own environment, since PyTensor caps numba's version.
.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	touch $@
