# Each target installs what it needs into $(VENV).
SHELL := bash
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Arguments for pytest, the demo or the benchmarks, such as ARGS="-k minilm".
ARGS ?=

.PHONY: test test-quick lint demo notebooks test-models fine-tune bench gpu-programs test-gpu docs

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -q $(ARGS)

# Some of every layer, in under two minutes. For one operator: make test ARGS="--operator GridSample".
QUICK := tests/test_{layering,model,cli}.py tests/released tests/core/test_public.py \
	tests/ops/test_{edge_cases,against_pytorch}.py tests/kernels/test_stamps.py tests/spatial/test_flows.py \
	tests/domains/test_training.py tests/convert/{graph/test_coverage,files/test_saving}.py \
	tests/convert/{passes/test_rewrites,run/test_value_dependent_shapes,control/test_control_flow}.py
test-quick: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -q $(QUICK) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(VENV)/.demo
	$(BIN)/python examples/train_spatial_transformer.py $(ARGS)

# Short versions, which change no file. To run them in full and store their outputs: ARGS=--write.
notebooks: $(VENV)/.notebooks
	$(BIN)/python notebooks/run.py $(ARGS)

test-models: $(VENV)/.test $(VENV)/.peers $(VENV)/.packaged-models
	$(BIN)/python -m pytest -q -s tests/models $(ARGS)

fine-tune: $(VENV)/.demo $(VENV)/.peers
	$(BIN)/python examples/fine_tune_resnet.py "$$($(BIN)/python -m tests.models.zoo resnet-50-unfused | tail -n 1)"

bench: $(VENV)/.peers $(VENV)/.packaged-models
	$(BIN)/python -m benchmarks $(ARGS)

# The plugin stays out of the environment, where JAX would look for a card at every start.
gpu-programs: $(VENV)/.peers $(VENV)/.cuda-plugin
	PYTHONPATH=$(VENV)/cuda-plugin $(BIN)/python -m benchmarks.gpu_programs $(ARGS)

# An accelerator's JAX is the user's to install, so this takes $(PYTHON) if that has JAX, and installs nothing.
test-gpu:
	@python=$(PYTHON); \
	$$python -c 'import jax, onnx' 2>/dev/null || { $(MAKE) $(VENV)/.test || exit; python=$(BIN)/python; }; \
	$$python -m tests.accelerator $(ARGS); status=$$?; \
	$$python -m benchmarks.accelerator $(ARGS) && exit $$status

docs: $(VENV)/.test
	$(BIN)/python -m docs.list_operators

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Only their ONNX files are read, so their dependencies are not needed.
$(VENV)/.packaged-models: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps silero-vad==6.3 magika==1.0.3 rapidocr-onnxruntime==1.4.4
	touch $@

$(VENV)/.cuda-plugin: $(VENV)/.peers
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)'); \
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/cuda-plugin \
		jax-cuda13-{pjrt,plugin}==$$version
	touch $@

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
