# The ends of the supported range. Each venv takes several GB, so CI runs neither.
NEWEST_PYTHON ?= python3.12
OLDEST_TORCH := 2.11.0
PROJECT := --editable '.[torch,jax,mpi,remote]' --editable backends/simnpu

.PHONY: test-newest test-oldest-torch

test-newest: .venv-newest/.ready
	.venv-newest/bin/python -m pytest -n 2 --dist loadfile $(ARGS)

test-oldest-torch: .venv-oldest/.ready
	.venv-oldest/bin/python -m pytest -n 2 --dist loadfile -k 'not jax and not tensorflow' $(ARGS)

.venv-newest/.ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --no-compile --upgrade $(PROJECT) $(TESTING)
	.venv-newest/bin/python -m pip install --quiet --no-deps $(WITHOUT_DEPENDENCIES)
	touch $@

.venv-oldest/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-oldest
	sed -e 's/^torch==.*/torch==$(OLDEST_TORCH)/' -e '/^triton==/d' constraints.txt \
		> .venv-oldest/constraints.txt
	.venv-oldest/bin/python -m pip install --quiet --no-compile \
		--constraint .venv-oldest/constraints.txt $(PROJECT) $(TESTING)
	.venv-oldest/bin/python -m pip install --quiet --no-deps $(WITHOUT_DEPENDENCIES)
	touch $@
