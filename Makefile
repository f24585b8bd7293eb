PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Which real-engine tests to run, as a pytest -k expression, and the engines that they need.
CASES ?=
ENGINES ?= sglang 0.5.19 0.5.23 1.0.1 vllm 0.33.0 0.36.0 llamacpp litellm lmcache envoy dynamo smg
# The guard's tensor code runs in these engines' own Pythons, since torch is no dependency of ours.
GUARD_ENGINES ?= sglang 0.5.19 0.5.23 1.0.1 vllm 0.33.0
# Engines of the matrix, such as glm5-1.0.1. Empty runs all.
ONLY ?=
GUARD_PYTEST := $(VENV)/guard-pytest
CLIENT_TOOLS := $(abspath $(VENV))/client-tools
DEPLOY_TOOLS := $(abspath $(VENV))/deploy-tools
CLUSTER_TOOLS := $(abspath $(VENV))/cluster-tools

.PHONY: demo test test-guard test-fields test-clients test-deploy test-cluster test-install lint verify demo-sglang test-engines matrix benchmark benchmark-prefixes

demo: $(VENV)/.installed
	$(BIN)/kvfence demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

test-guard: $(VENV)/.installed $(GUARD_PYTEST)/.installed
	set -e; engines=$$($(BIN)/python -m lab install $(GUARD_ENGINES)); \
	printf '%s\n' "$$engines" | while read -r engine; do \
	  echo "$$engine"; \
	  PYTHONPATH=src:$(GUARD_PYTEST) "$$engine/bin/python" -m pytest -q -rs \
	    --confcutdir tests/guard/tensors tests/guard/tensors </dev/null; \
	done

test-fields: $(VENV)/.installed
	set -e; engines=$$($(BIN)/python -m lab install $(GUARD_ENGINES)); \
	printf '%s\n' "$$engines" | while read -r engine; do \
	  echo "$$engine"; \
	  PYTHONPATH=src "$$engine/bin/python" tests/clients/request_models.py </dev/null; \
	done

test-clients: $(VENV)/.installed-dev $(CLIENT_TOOLS)/.installed
	CLIENT_TOOLS=$(CLIENT_TOOLS) $(BIN)/python -m lab isolated -- $(BIN)/pytest -q -m client tests/clients

test-deploy: $(VENV)/.installed-dev $(DEPLOY_TOOLS)/.installed
	PATH="$(DEPLOY_TOOLS)/bin:$$PATH" $(BIN)/pytest -q -rs tests/deploy

test-cluster: $(VENV)/.installed-dev $(CLUSTER_TOOLS)/.installed
	PATH="$(CLUSTER_TOOLS)/bin:$$PATH" $(BIN)/pytest -q -m cluster tests/cluster

test-install:
	PYTHON=$(PYTHON) tests/docs/installs.sh

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

verify: $(VENV)/.installed-dev
	$(BIN)/kvfence verify

demo-sglang: $(VENV)/.installed
	$(BIN)/python -m lab install sglang 0.5.19
	$(BIN)/python -m lab isolated -- $(BIN)/python -m demos.sglang

test-engines: $(VENV)/.installed-dev
	$(BIN)/python -m lab install $(ENGINES)
	$(BIN)/python -m lab fetch || echo "Tests that need that model cannot run."
	$(BIN)/python -m lab isolated -- $(BIN)/pytest -v -s -rsfE -m engine -k "$(CASES)" tests/engines

matrix: $(VENV)/.installed
	$(BIN)/python -m lab install $(GUARD_ENGINES)
	$(BIN)/python -m lab isolated -- $(BIN)/python -m benchmarks.matrix --write docs/reference/results.md \
	  $(addprefix --only=,$(ONLY))

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.audit_scaling
	$(BIN)/python -m benchmarks.timing_power
	$(BIN)/python -m benchmarks.audit_faults
	$(BIN)/python -m benchmarks.check_logs
	$(BIN)/python -m benchmarks.check_nodes
	$(BIN)/python -m benchmarks.check_repository
	$(BIN)/python -m benchmarks.gateway.cpu
	$(BIN)/python -m benchmarks.gateway.soak
	set -e; engine=$$($(BIN)/python -m lab install sglang 0.5.19); \
	PYTHONPATH=src "$$engine/bin/python" -m benchmarks.guard.check; \
	PYTHONPATH=src "$$engine/bin/python" -m benchmarks.guard.seal

benchmark-prefixes: $(VENV)/.installed
	$(BIN)/python -m lab install sglang 1.0.1 vllm 0.33.0
	$(BIN)/python -m lab isolated -- $(BIN)/python -m benchmarks.guard.prefixes sglang 1.0.1
	$(BIN)/python -m lab isolated -- $(BIN)/python -m benchmarks.guard.prefixes vllm 0.33.0

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvfence needs Python 3.11 or later: set PYTHON")'
	@# Debian's Python comes without pip's bootstrap unless python3-venv is installed.
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.installed

# In a folder of its own, so that an engine's cached environment stays as it was built.
$(GUARD_PYTEST)/.installed: constraints.txt | $(BIN)/python
	rm -rf $(GUARD_PYTEST)
	$(PIP) --target $(GUARD_PYTEST) pytest pytest-asyncio
	touch $@

# The newest releases, on purpose. Remove the folder to take newer ones.
$(CLIENT_TOOLS)/.installed: | $(BIN)/python
	@command -v npm >/dev/null || { echo "npm is missing: install Node.js" >&2; exit 1; }
	rm -rf $(CLIENT_TOOLS)
	npm install --prefix $(CLIENT_TOOLS) --ignore-scripts --no-audit --no-fund \
	  @openai/codex @anthropic-ai/claude-code
	$(PYTHON) -m venv $(CLIENT_TOOLS)/python
	$(CLIENT_TOOLS)/python/bin/pip install --quiet openai anthropic openai-agents
	touch $@

$(CLUSTER_TOOLS)/.installed: | $(BIN)/python
	@command -v micromamba >/dev/null || { \
	  echo "micromamba is missing. Or put etcd, kube-apiserver, kubectl, helm and openssl on PATH and run pytest -m cluster" >&2; \
	  exit 1; }
	rm -rf $(CLUSTER_TOOLS)
	micromamba create --quiet --yes --prefix $(CLUSTER_TOOLS) --override-channels \
	  --channel conda-forge kubernetes-server kubernetes-client kubernetes-helm etcd openssl
	touch $@

# conda-forge's prometheus has no promtool, so Debian's is unpacked, which needs no root.
$(DEPLOY_TOOLS)/.installed: | $(BIN)/python
	@for tool in micromamba apt-get dpkg; do command -v $$tool >/dev/null || { \
	  echo "$$tool is missing. Or put helm, promtool and actionlint on PATH and run pytest tests/deploy" >&2; \
	  exit 1; }; done
	rm -rf $(DEPLOY_TOOLS)
	micromamba create --quiet --yes --prefix $(DEPLOY_TOOLS) --override-channels \
	  --channel conda-forge kubernetes-helm actionlint kustomize docker-compose
	mkdir $(DEPLOY_TOOLS)/debian
	cd $(DEPLOY_TOOLS)/debian && apt-get download prometheus && dpkg -x prometheus_*.deb .
	mv $(DEPLOY_TOOLS)/debian/usr/bin/promtool $(DEPLOY_TOOLS)/bin/
	rm -rf $(DEPLOY_TOOLS)/debian
	touch $@
