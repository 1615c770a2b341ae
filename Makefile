PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# tensorflow-cpu stands in for the tensorflow extra: it is the same library, without CUDA.
TESTING := tensorflow-cpu keras optax flax equinox mpich attrs safetensors cryptography \
	transformers peft diffusers datasets torchdata torchao tensordict torch-geometric addict yapf \
	omegaconf ml_collections pydantic msgspec madgrad pytorch_optimizer schedulefree \
	accelerate lightning-fabric pytorch-lightning libcst expecttest \
	orbax-checkpoint matplotlib scikit-learn tqdm \
	pytest pytest-xdist pytest-timeout hypothesis hatchling
# The tests use a few files of these, which need neither torchvision nor OpenCV.
WITHOUT_DEPENDENCIES := timm mmengine
DEVELOPMENT := $(TESTING) 'mlx[cpu]' ipykernel jupyter_client \
	'moto[s3]' flask flask-cors s3fs aiobotocore boto3 ruff mypy import-linter build \
	mkdocs mkdocstrings-python

.DEFAULT_GOAL := demo
.PHONY: demo test test-integration lint docs bench wheel

demo: $(VENV)/.demo
	rm -rf runs/demo
	$(BIN)/python examples/train_torch.py runs/demo

test: $(VENV)/.ready
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-integration: $(VENV)/.ready .venv-mindspore/.ready .venv-triton/.ready
	$(BIN)/python -m pytest -n 2 --dist loadfile -m integration $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.ready
	$(BIN)/mkdocs build

bench: $(VENV)/.ready
	$(BIN)/python -m benchmarks $(ARGS)

wheel: $(BIN)/python
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[torch]' scikit-learn tqdm
	touch $@

$(VENV)/.ready: $(VENV)/.demo Makefile backends/simnpu/pyproject.toml
	$(INSTALL) --editable '.[torch,jax,mpi,remote]' --editable backends/simnpu $(DEVELOPMENT)
	$(INSTALL) --no-deps $(WITHOUT_DEPENDENCIES)
	touch $@

# Apart from the venv: torch would import it in every test, and it can crash beside TensorFlow.
.venv-triton/.ready: constraints.txt | $(BIN)/python
	$(INSTALL) --no-deps --upgrade --target $(@D) triton
	touch $@

include mk/*.mk
