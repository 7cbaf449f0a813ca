PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# The install compiles no module ahead, so each must be allowed to keep its bytecode when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install run test lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	@# Compiles the kernels, so that the first run does not have to.
	$(BIN)/fedgraph simulate data.nodes=100 rounds=1 out=.venv/first-run overwrite=true >/dev/null
	$(BIN)/python -c 'import grpc, polars, torch_geometric'
	touch $@

run: install
	$(BIN)/fedgraph simulate $(ARGS)

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
