PYTHON ?= python3
BIN := .venv/bin
# uv does not read pip's settings, so pass on any local directories of wheels.
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt \
	$(addprefix --find-links ,$(PIP_FIND_LINKS))

.PHONY: app install test lint docs bench

# The app compiles the models and fits the examples in the background.
app: .venv/runtime
	$(BIN)/workbench app

install: .venv/prepared
ifdef TORCH_BACKEND
	$(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt \
		--torch-backend $(TORCH_BACKEND) --reinstall-package torch torch
endif

# Many tests wait for a browser or a kernel, so a third process keeps two cores busy.
test: .venv/installed
	$(BIN)/pytest --numprocesses=3 --dist=loadscope $(if $(RECORDINGS),--recordings=$(RECORDINGS)) $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/html

bench: install
	$(INSTALL) --editable '.[bench]'
	# pcx needs an older jax than dynamax does, so it has an environment of its own.
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv/pcx
	$(BIN)/uv pip install --quiet --python .venv/pcx/bin/python pcx
	PCX_PYTHON=$(CURDIR)/.venv/pcx/bin/python \
		$(BIN)/python -m benchmarks $(if $(RECORDINGS),--recordings=$(RECORDINGS)) $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/runtime: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[formats]'
	touch $@

.venv/installed: .venv/runtime
	$(INSTALL) --compile-bytecode --editable '.[formats,dev,docs]'
	$(BIN)/python -m compileall -q workbench
	touch $@

.venv/prepared: .venv/installed
	$(BIN)/workbench prepare
	touch $@
