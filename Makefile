PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGE ?= --editable=.
MODELS := .tools/models
TORCH := .tools/torch
S3 := .tools/s3
PROMETHEUS := .tools/prometheus
CLASSES := $(VENV)/spark-classes.jsa
# How many test files run side by side. With 0, the tests run in pytest's own process.
JOBS ?= auto
# The tests start thousands of Python processes, and each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all install-platforms test-platforms test-ray test-databricks
.PHONY: models torch s3 prometheus unit simulate lint docs bench soak

demo: $(VENV)/.runtime
	@$(BIN)/ray-on-spark demo

test: $(VENV)/.dev $(CLASSES)
	$(BIN)/pytest -n $(JOBS) -m "not slow and not platform" $(ARGS)

test-slow: $(VENV)/.dev $(CLASSES) models torch s3
	$(BIN)/pytest -n $(JOBS) -m slow $(ARGS)

test-all: $(VENV)/.dev $(CLASSES) models torch s3
	$(BIN)/pytest -n $(JOBS) -m "not platform" --durations=20 $(ARGS)

models: $(MODELS)/.all-MiniLM-L6-v2

torch: $(TORCH)/.ready

s3: $(S3)/bin/minio

prometheus: $(PROMETHEUS)/usr/bin/promtool

install-platforms: $(VENV)/.dev $(BIN)/uv
	.ci/install-platforms $(BIN)

test-platforms: install-platforms
	.ci/isolated $(BIN)/pytest -m platform tests/platforms $(ARGS)

test-ray: $(BIN)/uv
	$(if $(RAY),,$(error Name a release, as in: make test-ray RAY=2.49 SPARK=3.5))
	.ci/test-ray $(BIN)/uv '$(PYTHON)' '$(PACKAGE)' '$(RAY)' '$(SPARK)' -n $(JOBS) $(ARGS)

test-databricks: $(BIN)/uv
	$(if $(wildcard .ci/databricks/$(RUNTIME).txt),,$(error Name a runtime: RUNTIME=16.4 or RUNTIME=19))
	.ci/test-ray $(BIN)/uv '$(PYTHON)' '$(PACKAGE)' '.ci/databricks/$(RUNTIME).txt' '' -n $(JOBS) $(ARGS)

unit: $(VENV)/.dev
	$(BIN)/pytest -m "not slow" tests/unit $(ARGS)

simulate: $(VENV)/.dev
	$(BIN)/python -m tests.simulation $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.dev models
	$(BIN)/python -m benchmarks.launchers
	$(BIN)/python -m benchmarks.idle
	$(BIN)/python -m benchmarks.throughput
	$(BIN)/python -m benchmarks.encryption
	$(BIN)/python -m benchmarks.sharing --chart build/sharing.png
	$(BIN)/python -m benchmarks.many_workers
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.data_speed
	$(BIN)/python -m benchmarks.wide_tables
	$(BIN)/python -m benchmarks.streaming
	$(BIN)/python -m benchmarks.data_round_trip
	$(BIN)/python -m benchmarks.data_round_trip --routes toPandas --scale

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

$(MODELS)/.all-MiniLM-L6-v2: | $(VENV)/.dev
	$(BIN)/python -c "import huggingface_hub as hub; \
	  [hub.hf_hub_download('Xenova/all-MiniLM-L6-v2', file, cache_dir='$(MODELS)') \
	   for file in ('tokenizer.json', 'onnx/model.onnx')]"
	@touch $@

# PyPI's PyTorch brings gigabytes of CUDA libraries. This Python has conda-forge's, and then the venv.
$(TORCH)/.ready: | $(VENV)/.dev
	micromamba create --quiet --yes --prefix $(abspath $(TORCH)) --channel conda-forge \
	  python=$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_python_version())") \
	  pytorch-cpu 'libblas=*=*openblas' transformers
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	  >$$($(TORCH)/bin/python -c "import site; print(site.getsitepackages()[0])")/venv.pth
	$(TORCH)/bin/python -c "import huggingface_hub as hub; \
	  hub.snapshot_download('sentence-transformers/all-MiniLM-L6-v2', cache_dir='$(MODELS)', \
	    allow_patterns=['config.json', 'model.safetensors', 'tokenizer*.json', 'vocab.txt'])"
	@touch $@

# An S3-compatible server, for the tests of logs in a store.
$(S3)/bin/minio:
	micromamba create --quiet --yes --prefix $(abspath $(S3)) --channel conda-forge minio-server

# conda-forge's Prometheus lacks promtool. Debian's is only unpacked, since installing it starts a
# service. Some releases have promtool in a package of its own.
$(PROMETHEUS)/usr/bin/promtool:
	mkdir -p $(PROMETHEUS)
	cd $(PROMETHEUS) && \
	  apt-get download -qq $$(apt-cache search --names-only '^prom(etheus|tool)$$' | cut -d' ' -f1) && \
	  for package in *.deb; do dpkg --extract $$package . && rm $$package; done
	test -x $@

$(CLASSES): $(VENV)/.dev
	$(BIN)/python -m tests.support.class_archive

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.runtime: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.runtime
