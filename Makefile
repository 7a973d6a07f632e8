PYTHON ?= python3
# What `make setup` installs beside sagetext itself. The demo and a deploy need none of it.
EXTRAS ?= [dev,torch,sagemaker,plot,eval]
INSTALL_PACKAGES ?= .venv/bin/python -m pip install --disable-pip-version-check --no-compile

INSTALLED := .venv/.installed$(if $(EXTRAS),-extras)
# tests/conftest.py groups and orders the files.
PYTEST := .venv/bin/pytest --dist loadgroup --no-loadscope-reorder --durations=25
# pip compiles nothing here, so without bytecode every process would compile torch or the CDK anew.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/node_modules/.bin:$(PATH)

.PHONY: setup demo test test-system lint deploy destroy

setup: $(INSTALLED) node_modules/.installed

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL_PACKAGES) -c constraints.txt -e ".$(EXTRAS)"
	touch $@

node_modules/.installed: package.json
	npm install --no-package-lock --no-audit --no-fund
	touch $@

demo:
	@$(MAKE) --no-print-directory setup EXTRAS=
	.venv/bin/python examples/demo.py

# Each worker loads its own models, so more of them would cost more memory than they save time.
test: setup
	$(PYTEST) -n 2 -m "not slow"

# These spend much of their time waiting for the CDK and for servers, so they get more workers.
test-system: setup
	$(PYTEST) -n 3 -m slow -o norecursedirs=

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

deploy:
	@$(MAKE) --no-print-directory setup EXTRAS=
	.venv/bin/sagetext deploy $(ARGS)

destroy:
	@$(MAKE) --no-print-directory setup EXTRAS=
	.venv/bin/sagetext teardown --all $(ARGS)
