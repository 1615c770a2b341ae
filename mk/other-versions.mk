# Checks on versions and runtimes other than the pinned ones. They are too large for CI.

.PHONY: test-xla

# torch_xla's CPU runtime. The second variable keeps it from asking a cloud metadata service.
ON_XLA := PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1

test-xla: .venv-xla/.ready
	$(ON_XLA) .venv-xla/bin/polyaccel conformance --backend torch --device xla
	$(ON_XLA) .venv-xla/bin/python -m pytest tests/backends/xla_checks.py $(ARGS)

# About 7 GB: this torch is a CUDA build.
.venv-xla/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/python -m pip install --quiet --no-compile torch==2.9.0 torch_xla==2.9.0 \
		--editable . scikit-learn tqdm pytest pytest-timeout
	touch $@
