# `make gpu-check` is for a machine that has torch and JAX for CUDA, and perhaps no network. It tests
# the wheel in dist/, unpacked under build/, and installs nothing into that machine's Python.
GPU_PYTHON_VERSION ?= 3.12

.PHONY: gpu-check gpu-wheels

gpu-check:
	$(PYTHON) mk/gpu_check.py

# For a GPU machine that lacks polyaccel's dependencies or pytest. Run it here, and take dist/ along.
gpu-wheels: wheel
	$(BIN)/python -m pip download --quiet --constraint constraints.txt --dest dist/gpu-wheels \
		--only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		ml_dtypes cloudpickle psutil safetensors xxhash rich pytest pytest-timeout
