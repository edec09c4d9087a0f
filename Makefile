PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STUBS ?= client
EMULATOR := $(BIN)/python -m tests.cuda_emulator
CUDA_TESTS := gpu or emulated or races
CLIENT_TESTS := tests/client tests/files tests/user_kernels
TWO_GPU_TESTS := tests/test_docs.py tests/client/test_views.py tests/client/test_gpu_arrays.py \
	tests/devices/test_cuda_hardware.py tests/devices/test_cuda_pipeline.py tests/devices/test_gpu_kernels.py \
	tests/user_kernels/test_launches.py
SLOW_PAGES := (example or serve-a-model or publish-weights or cluster)

.PHONY: demo test test-slow test-asyncio test-cuda test-cluster lint stubs reference bench gpu-check

demo: $(VENV)/.installed
	$(BIN)/tensorhold demo

test: $(VENV)/.installed-test
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not cluster and not ($(CUDA_TESTS))" $(ARGS)

test-slow: $(VENV)/.installed-test
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not cluster and not ($(CUDA_TESTS))" $(ARGS)

test-asyncio: $(VENV)/.installed-test
	$(BIN)/pytest -n 2 --dist worksteal --asyncio -m "not slow and not ($(CUDA_TESTS))" $(CLIENT_TESTS) $(ARGS)

# These spend much of their time waiting for leases, so a third worker pays.
test-cluster: $(VENV)/.installed-test
	$(BIN)/pytest -n 3 --dist worksteal -m "cluster and not ($(CUDA_TESTS))" $(ARGS)

# The second pass also runs each kernel's threads in the opposite order, which must change no result.
test-cuda: $(VENV)/.installed-test $(VENV)/.installed-emulator
	$(EMULATOR) $(BIN)/tensorhold demo --device cuda:0
	$(EMULATOR) $(BIN)/pytest -n 2 --dist worksteal -m "$(CUDA_TESTS)" $(ARGS)
	$(EMULATOR) --gpus 2 $(BIN)/tensorhold demo --device cuda:1
	$(EMULATOR) --gpus 2 --backwards $(BIN)/pytest -n 2 --dist worksteal -m gpu -k "not $(SLOW_PAGES)" $(TWO_GPU_TESTS) $(ARGS)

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

reference: $(VENV)/.installed
	$(BIN)/python scripts/make_reference.py > docs/reference.md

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

$(VENV)/.installed-emulator: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[cuda13,opencl]' --group emulator
	touch $@

# Everything at once, which is quicker than each in turn.
$(VENV)/.installed-ci: $(VENV)/.created pyproject.toml
	$(BIN)/pip install --quiet --editable '.[cluster,cuda13,images,opencl,ui]' $(addprefix --group ,ci emulator lint test)
	touch $(VENV)/.installed $(addprefix $(VENV)/.installed-,ci emulator lint test)

$(VENV)-stubs/.installed-stubs: $(VENV)-stubs/.created pyproject.toml
	$(@D)/bin/pip install --quiet --group stubs
	touch $@
