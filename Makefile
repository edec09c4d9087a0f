PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STUBS ?= client

.PHONY: demo test lint stubs bench gpu-check

demo: $(VENV)/.installed
	$(BIN)/tensorhold demo

test: $(VENV)/.installed-test
	$(BIN)/pytest -n 2 -m "not emulated" $(ARGS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint

# The generator is older than the runtime, so it has an environment of its own.
stubs: $(VENV)-stubs/.installed-stubs
	$(VENV)-stubs/bin/python -m grpc_tools.protoc -I protos --python_out=$(STUBS) --pyi_out=$(STUBS) \
		protos/tensorhold/v1/*.proto
	$(VENV)-stubs/bin/python -m grpc_tools.protoc -I protos --grpc_python_out=$(STUBS) \
		protos/tensorhold/v1/store.proto

bench: $(VENV)/.installed-peers
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, so that it also works offline, in any Python that has the dependencies.
gpu-check:
	PYTHONPATH="$(CURDIR)/client:$(CURDIR)/server$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check

$(VENV)/.created $(VENV)-stubs/.created:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'pip>=25.1'
	touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --group $*
	touch $@

$(VENV)-stubs/.installed-stubs: $(VENV)-stubs/.created pyproject.toml
	$(@D)/bin/pip install --quiet --group stubs
	touch $@
