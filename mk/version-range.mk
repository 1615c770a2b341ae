# The ends of the supported range. Each venv takes several GB, so CI runs neither.
NEWEST_PYTHON ?= python3.12
OLDEST_TORCH := 2.11.0
PROJECT := --editable '.[torch,jax,mpi,remote]' --editable backends/simnpu
# The empty file takes the place of any constraints in pip's configuration, for these commands alone.
NEWEST_PIP := PIP_CONSTRAINT=/dev/null .venv-newest/bin/python -m pip
NEWEST_INSTALL := $(NEWEST_PIP) install --quiet --no-compile --upgrade --upgrade-strategy eager
# The releases that the other libraries cannot be imported with. Flax 0.12.12's nnx uses a private
# name that JAX 0.12.2 has dropped, and TensorFlow 2.22 sets an attribute on NumPy's issubdtype.
HELD_BACK := 'jax!=0.12.2' 'numpy<2.6'

.PHONY: newest-venv test-newest test-oldest-torch

test-newest: newest-venv
	.venv-newest/bin/python -m pytest -n 2 --dist loadfile $(ARGS)

test-oldest-torch: .venv-oldest/.ready
	.venv-oldest/bin/python -m pytest -n 2 --dist loadfile -k 'not jax and not tensorflow' $(ARGS)

# It upgrades at each run. torch is asked for by the version that the index lists first, so that
# pip fails, and names the conflict, where it would have settled for an older one.
newest-venv:
	$(NEWEST_PYTHON) -m venv .venv-newest
	torch=$$($(NEWEST_PIP) index versions torch | sed -n 's/^torch (\(.*\))$$/\1/p'); \
	$(NEWEST_INSTALL) "torch==$${torch:?the index lists no release}" $(HELD_BACK) \
		$(PROJECT) $(TESTING)
	$(NEWEST_INSTALL) --no-deps $(WITHOUT_DEPENDENCIES)

.venv-oldest/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-oldest
	sed -e 's/^torch==.*/torch==$(OLDEST_TORCH)/' -e '/^triton==/d' constraints.txt \
		> .venv-oldest/constraints.txt
	.venv-oldest/bin/python -m pip install --quiet --no-compile \
		--constraint .venv-oldest/constraints.txt $(PROJECT) $(TESTING)
	.venv-oldest/bin/python -m pip install --quiet --no-deps $(WITHOUT_DEPENDENCIES)
	touch $@
