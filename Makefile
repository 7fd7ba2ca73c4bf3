PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
unexport PYTHONDONTWRITEBYTECODE  # the tests start many interpreters

.PHONY: test test-tensors test-models test-rest test-quick test-gpu bench-gpu lint demo bench docs check-install \
	test-torch-versions

# Three parts run at once, so that the cores have work while a test waits. Unlike workers that share a queue, fixed
# parts give every test the same predecessors in each run.
TENSORS := $(addprefix tests/,fsdp parallel rules tensor)
MODELS := $(addprefix tests/,checkpoint/huggingface integrations models)
# These follow the rest, which ends first.
MANUAL := $(addprefix tests/,planner test_demo.py test_docs.py test_pretrain_example.py)
JOBS ?= 4
PARTS := lint test-tensors test-models test-rest

test: $(READY)
	@$(MAKE) --no-print-directory --keep-going --jobs=$(JOBS) $(if $(filter output-sync,$(.FEATURES)),--output-sync) $(PARTS)

test-tensors: $(READY)
	$(BIN)/pytest $(TENSORS)

test-models: $(READY)
	$(BIN)/pytest $(MODELS)

test-rest: $(READY)
	$(BIN)/pytest $(addprefix --ignore=,$(TENSORS) $(MODELS) $(MANUAL))
	$(BIN)/pytest $(MANUAL)

# The core, in under two minutes. Run the tests of the folder that you are changing too.
QUICK := base layout debug parallel fsdp tensor/core/test_aliasing.py tensor/autograd tensor/dispatch \
	tensor/api/test_local.py tensor/test_dtensor.py tensor/test_training.py rules/test_reductions.py \
	checkpoint/format/test_format.py test_architecture.py test_released_api.py

test-quick: $(READY)
	$(BIN)/pytest -m "not slow" $(addprefix tests/,$(QUICK))

# These two use the packages that $(PYTHON) has, and install nothing.
ON_GPUS := export PYTHONPATH=src:.$${PYTHONPATH:+:$$PYTHONPATH} \
	&& SHARDWISE_TRANSPORT=$${SHARDWISE_TRANSPORT-$$($(PYTHON) -m benchmarks.devices)} && export SHARDWISE_TRANSPORT &&
NEEDS := $(PYTHON) scripts/check_packages.py
DEVICE ?= cuda

test-gpu:
	@$(NEEDS) pytest
	$(ON_GPUS) SHARDWISE_TEST_DEVICE=$(DEVICE) $(PYTHON) -m pytest -m accelerator \
		$$(grep -rlE --include='test_*.py' 'on_accelerator|mark.accelerator' tests)

bench-gpu:
	@$(NEEDS)
	$(ON_GPUS) $(PYTHON) -m benchmarks.accelerator --device $(DEVICE)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(READY)
	$(BIN)/python examples/finetune.py

bench: $(READY)
	$(BIN)/python -m benchmarks

docs: $(READY)
	$(BIN)/pip install --quiet --editable ".[docs]"
	$(BIN)/mkdocs build --strict

check-install: $(READY)
	$(BIN)/python scripts/check_install.py

test-torch-versions:
	PYTHON=$(PYTHON) scripts/test_torch_versions.sh

# Python compiles only the modules that get imported. The last command does that for those that all tests need.
$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt --editable .
	$(BIN)/python -c "import shardwise, torch._dynamo"
	touch $@
