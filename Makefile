PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# tensorflow-cpu stands in for the tensorflow extra: it is the same library, without CUDA.
DEVELOPMENT := tensorflow-cpu keras optax flax mpich attrs safetensors cryptography transformers \
	accelerate lightning-fabric orbax-checkpoint matplotlib \
	'moto[s3]' flask flask-cors s3fs aiobotocore boto3 \
	pytest pytest-xdist pytest-timeout hypothesis ruff mypy import-linter build hatchling

.DEFAULT_GOAL := demo
.PHONY: demo test test-integration lint bench wheel

demo: $(VENV)/.demo
	rm -rf runs/demo
	$(BIN)/python examples/train_torch.py runs/demo

test: $(VENV)/.ready
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-integration: $(VENV)/.ready .venv-mindspore/.ready
	$(BIN)/python -m pytest -n 2 --dist loadfile -m integration $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.ready
	$(BIN)/python -m benchmarks $(ARGS)

wheel: $(BIN)/python
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[torch]' scikit-learn tqdm
	touch $@

# One file of timm is a reference in the tests; its dependency torchvision is not needed.
$(VENV)/.ready: $(VENV)/.demo Makefile backends/simnpu/pyproject.toml
	$(INSTALL) --editable '.[torch,jax,mpi,remote]' --editable backends/simnpu $(DEVELOPMENT)
	$(INSTALL) --no-deps timm
	touch $@

include mk/*.mk
