PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo docs test lint wheel

demo: $(INSTALLED)
	$(BIN)/torch-mlu-cross info
	$(BIN)/torch-mlu-cross bench --quick
	$(BIN)/python examples/pose_graph.py
	$(BIN)/torch-mlu-cross solve out/sphere.g2o --plot out/sphere.png
	$(BIN)/python examples/robot.py
	$(BIN)/python examples/sweep.py
	$(BIN)/python examples/sweep.py

# OpenMP's idle threads spin by default, and would take the cores from the other test process.
# Many tests start a new Python, which would compile the package each time where it may not keep bytecode.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q torch_mlu_cross
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

# mypy's cache can hide an error that a bare checkout shows.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --cache-dir=/dev/null

# Builds the manual in out/site. A broken link fails, and so does a public name with no entry.
docs: $(INSTALLED)
	PATH="$(BIN):$$PATH" $(BIN)/python -m mkdocs build

# Builds dist/, and tries the wheel in a new environment that has none of the extras.
wheel: $(INSTALLED)
	rm -rf dist
	$(BIN)/python -m build --quiet
	bare=$$(mktemp -d) && trap 'rm -rf "$$bare"' EXIT \
	&& $(BIN)/python -m venv "$$bare" \
	&& "$$bare/bin/python" -m pip install --quiet --no-compile "$(TORCH)" dist/*.whl \
	&& "$$bare/bin/python" tests/installed.py

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
