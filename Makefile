PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-pymc test-formats lint bench gpu wine

demo: .venv/tsne.installed
	$(BIN)/python examples/tsne/tsne.py tsne.png

test: .venv/dev.installed
	$(BIN)/python -m pytest -n auto --dist worksteal

# PyMC needs Python 3.12, so it has an environment of its own.
test-pymc: .venv-pymc/installed
	.venv-pymc/bin/python -m pytest -n auto --dist worksteal tests/pymc

# Parquet, Feather and AnnData. pyarrow would add to the benchmarks' memory in .venv, and PyMC's environment has it anyway.
test-formats: .venv-pymc/installed
	.venv-pymc/bin/python -m pytest tests/cli/test_formats.py

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-pymc/jax.installed .venv/tsne.installed .venv-peers/installed
	$(BIN)/python -m benchmarks --peers .venv-peers/bin/python --pytensor .venv-pymc/bin/python --details $(ARGS)
	$(BIN)/python -m benchmarks.solvers --peers .venv-peers/bin/python
	$(BIN)/python -m benchmarks.nets --peers .venv-peers/bin/python
	$(BIN)/python -m benchmarks.neighbours
	$(BIN)/python -m benchmarks.transforms
	$(BIN)/python -m benchmarks.jit
	.venv-pymc/bin/python -m benchmarks.pymc
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.elementwise
	$(BIN)/python -m benchmarks.cost_model
	$(BIN)/python -m benchmarks.providers
	$(BIN)/python -m benchmarks.export
	$(BIN)/python -m benchmarks.large_graphs
	$(BIN)/python -m benchmarks.many_weights

# The demo and the suite on Python for Windows. It needs micromamba and Wine.
wine:
	scripts/check_platform.sh 3.13 wine $(ARGS)

# The same tests of mode="cuda" on a real GPU, then its benchmark.
gpu: .venv/dev.installed .venv/cuda.installed .venv-gpu-peers/installed
	NUMBA_ENABLE_CUDASIM=0 SYMGRAPH_TEST_BACKENDS=all $(BIN)/python -m pytest tests/backends -k cuda
	NUMBA_ENABLE_CUDASIM=0 $(BIN)/python -m benchmarks.gpu --peers .venv-gpu-peers/bin/python

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/tsne.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[tsne]"
	touch $@

.venv/dev.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[tsne,dev]"
	touch $@

.venv/cuda.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[cuda]"
	touch $@

.venv-gpu-peers/installed:
	$(PYTHON) -m venv .venv-gpu-peers
	.venv-gpu-peers/bin/python -m pip install --quiet "jax[cuda12]" torch
	touch $@

.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv-pymc/bin/python:
	for python in $(PYTHON) python3.13 python3.12 $(HOME)/.pyenv/versions/3.1[23].*/bin/python; do \
		$$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && exec $$python -m venv .venv-pymc; \
	done; micromamba create --quiet --yes --prefix ./.venv-pymc --channel conda-forge python=3.12 pip

.venv-pymc/installed: pyproject.toml | .venv-pymc/bin/python
	.venv-pymc/bin/python -m pip install --quiet --no-compile --editable ".[pymc,formats]" \
		matplotlib psutil pytest pytest-xdist scikit-learn
	touch $@

.venv-pymc/jax.installed: .venv-pymc/installed
	.venv-pymc/bin/python -m pip install --quiet jax
	touch $@
