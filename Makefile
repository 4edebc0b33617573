PYTHON ?= python3.14
BIN := .venv/bin
UV := $(BIN)/uv
INSTALL := $(UV) pip install --quiet
AIRFLOW := apache-airflow==3.4.1 apache-airflow-providers-apache-beam==6.3.2 \
	apache-airflow-providers-google==23.3.0
PRISM := github.com/apache/beam/sdks/v2/go/cmd/prism@v2.79.0
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile

# uv compiles nothing, so without cached bytecode each subprocess would compile Beam and TensorFlow.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick test-runners install-runners cluster lint bench

demo: .venv/base
	$(BIN)/shardmill demo

test: .venv/dev .venv-tft/ready .venv-airflow/ready
	$(BIN)/pytest $(IN_PARALLEL) -m "not tft"
	.venv-tft/bin/pytest $(IN_PARALLEL) -m tft

quick: .venv/dev
	$(BIN)/pytest $(IN_PARALLEL) -m "not slow and not tft"

test-runners: .venv/dev .venv-tft/ready install-runners
	$(BIN)/pytest tests/clusters/test_*.py

install-runners: .clusters/patches.jar .clusters/prism

cluster: .venv/base .clusters/patches.jar
	$(BIN)/python -m clusters

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --package clusters
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m benchmarks $(JOBS)

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/base: pyproject.toml setup.py | $(UV)
	$(INSTALL) --python .venv --editable .
	touch $@

.venv/dev: pyproject.toml setup.py | $(UV)
	$(INSTALL) --python .venv --editable ".[tensorflow,torch,gcp,aws,formats]" --group dev
	touch $@ .venv/base

# tf.Transform needs Python 3.13: an installed one (also pyenv's), conda-forge's, or uv's download.
.venv-tft/bin/python: | $(UV)
	PYENV_VERSION=3.13 $(UV) venv --quiet --no-project --python 3.13 --no-python-downloads .venv-tft \
		|| micromamba create --quiet --yes --prefix $(CURDIR)/.venv-tft --channel conda-forge python=3.13 \
		|| $(UV) venv --quiet --no-project --python 3.13 .venv-tft

.venv-tft/ready: pyproject.toml setup.py | .venv-tft/bin/python
	$(INSTALL) --python .venv-tft --editable ".[tensorflow,gcp,aws,formats]" --group test
	touch $@

# Airflow pins many libraries, and runs pipelines with another interpreter, so it has its own venv.
.venv-airflow/ready: Makefile | $(UV)
	$(UV) venv --quiet --clear --python $(BIN)/python .venv-airflow
	$(INSTALL) --python .venv-airflow $(AIRFLOW)
	touch $@

.clusters/patches.jar: clusters/pom.xml clusters/PatchBeam.java
	rm -rf $@ .clusters/jars
	mvn --quiet --batch-mode --file clusters/pom.xml dependency:copy-dependencies \
		-DoutputDirectory="$(CURDIR)/.clusters/jars"
	java --class-path '.clusters/jars/*' clusters/PatchBeam.java $@

.clusters/prism: Makefile
	GOBIN="$(CURDIR)/.clusters" go install $(PRISM)
	touch $@
