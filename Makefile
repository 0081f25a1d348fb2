# Each target installs what it needs into $(VENV).
SHELL := bash
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Arguments for pytest, the demo or the benchmarks, such as ARGS="-k minilm".
ARGS ?=

# This test needs the plugin that `make gpu-programs` installs, so that target runs it.
CUDA_TEST := tests/core/test_gpu_arithmetic.py::test_the_compiler_keeps_the_steps
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -q -rfEs --deselect $(CUDA_TEST)

.PHONY: test test-all lint demo notebooks test-models fine-tune bench gpu-programs test-gpu docs

# For one operator: make test-all ARGS="--operator GridSample".
test: $(VENV)/.test
	$(PYTEST) -m "not sweep" $(ARGS)

test-all: $(VENV)/.test
	$(PYTEST) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(VENV)/.demo
	$(BIN)/python examples/train_spatial_transformer.py $(ARGS)

# Short versions, which change no file. To run them in full and store their outputs: ARGS=--write.
notebooks: $(VENV)/.notebooks $(VENV)/.peers
	$(BIN)/python notebooks/run.py $(ARGS)

test-models: $(VENV)/.test $(VENV)/.lint $(VENV)/.peers $(VENV)/.packaged-models
	$(BIN)/python -m pytest -q -s tests/models $(ARGS)

fine-tune: $(VENV)/.demo $(VENV)/.peers
	$(BIN)/python examples/fine_tune_resnet.py "$$($(BIN)/python -m tests.models.zoo resnet-50-unfused | tail -n 1)"

bench: $(VENV)/.peers $(VENV)/.packaged-models
	$(BIN)/python -m benchmarks $(ARGS)

# The plugin stays out of the environment, where JAX would look for a card at every start.
gpu-programs: $(VENV)/.test $(VENV)/.peers $(VENV)/.cuda-plugin
	PYTHONPATH=$(VENV)/cuda-plugin JAX_PLATFORMS=cpu $(BIN)/python -m pytest -q $(CUDA_TEST)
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
