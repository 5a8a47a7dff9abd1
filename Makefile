# gpu-check runs in PYTHON as it is. Everything else builds its environment from it.
CHECK_PYTHON := $(or $(PYTHON),$(wildcard .venv/bin/python),python3)
PYTHON ?= python3
FRAMEWORK ?= pytorch
PRECISION ?= fp32
DATA_DIR ?= ~/data
TEST_WORKERS ?= 2
OUTPUT_DIR ?= experiments/gpu_check

BIN := .venv/bin
PINS := constraints.txt setup.cfg
QUICKSTART := experiments/quickstart
LAPTOP := experiments/laptop_$(FRAMEWORK)
ALL_EXTRAS := pytorch,jax,data,laptop,loadgen,s3,gcs,slurm,tensorboard,wandb,dev

ifeq ($(filter pytorch jax,$(FRAMEWORK)),)
$(error FRAMEWORK must be pytorch or jax, not '$(FRAMEWORK)')
endif

.PHONY: run laptop install test test-all test-gpu gpu-check lint gpu-env tpu-env peer-env image-check

# Trains the AdamW baseline to the target, and writes a report of every such run so far.
run: .venv/.has-$(FRAMEWORK)
	$(BIN)/timetrial run --framework=$(FRAMEWORK) --precision=$(PRECISION) --workload=sotu_lm \
		--submission_path=adamw --tuning_ruleset=self --rng_seed=0 --data_dir='$(DATA_DIR)' \
		--experiment_dir=$(QUICKSTART) --experiment_name=adamw_$(FRAMEWORK)_$(PRECISION) --overwrite
	$(BIN)/timetrial score --submission_directory=$(QUICKSTART) --output_dir=experiments/quickstart_report

# Trains it on all nine twins, going on from where the last call stopped, and scores them.
laptop: .venv/.has-$(FRAMEWORK) .venv/.has-laptop
	$(BIN)/timetrial run --framework=$(FRAMEWORK) --precision=$(PRECISION) --workload=laptop \
		--submission_path=adamw --tuning_ruleset=self --rng_seed=0 --data_dir='$(DATA_DIR)' \
		--experiment_dir=$(LAPTOP) --resume_last_run --nosave_intermediate_checkpoints
	$(BIN)/timetrial score --submission_directory=$(LAPTOP) --output_dir=$(LAPTOP)_report

install: .venv/.has-all

test: .venv/.has-all
	$(BIN)/pytest -n $(TEST_WORKERS) --dist=worksteal -m 'not slow'

test-all: .venv/.has-all peer-env
	$(BIN)/pytest -n $(TEST_WORKERS) --dist=worksteal

test-gpu: .venv/.has-all
	$(BIN)/pytest --gpu -m gpu

# It installs nothing.
gpu-check:
	PYTHONPATH="$$PWD/src$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(CHECK_PYTHON) -P -m timetrial.benchmarks.gpu_check '$(OUTPUT_DIR)' \
		$(if $(PART),--part='$(PART)') --only='$(ONLY)' $(if $(filter-out 0,$(REHEARSE)),--rehearse)

lint: .venv/.has-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@# As a namespace package, or import-linter would miss the folders that have no __init__.py.
	$(BIN)/python -P -c 'import timetrial, importlinter.cli as cli; \
		timetrial.__spec__.has_location = False; cli.lint_imports_command()' --no-cache --no-logo

# With a compiler installed, every JAX program looks for its device, so each has an environment.
gpu-env: .venv-gpu/.has-gpu
tpu-env: .venv-tpu/.has-tpu

# transformers allows only an old tokenizers, with which `prepare` is many times slower.
peer-env: .venv-peer/.has-peer

image-check:
	docker/check-image

%/bin/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "timetrial needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv $*

.PRECIOUS: %/bin/python

.venv/.has-all: $(PINS) | .venv/bin/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$(ALL_EXTRAS)]'
	touch $@ .venv/.has-pytorch .venv/.has-jax .venv/.has-laptop

.venv/.has-%: $(PINS) | .venv/bin/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@

.venv-gpu/.has-gpu: PACKAGES := -e '.[gpu]'
.venv-tpu/.has-tpu: PACKAGES := -e '.[tpu]'
.venv-peer/.has-peer: PACKAGES := -e '.[pytorch,images,peer]' hypothesis pytest
.venv-peer/.has-peer: OWN_PINS := constraints-peer.txt
.venv-peer/.has-peer: constraints-peer.txt

# A first install that fails leaves nothing. An update that fails leaves what worked before.
.venv-gpu/.has-gpu .venv-tpu/.has-tpu .venv-peer/.has-peer: $(PINS)
	trap 'test -f $@ || rm -rf $(@D)' EXIT && trap 'exit 1' HUP INT TERM \
		&& $(MAKE) --no-print-directory $(@D)/bin/python \
		&& awk -F= '!pinned[$$1]++' $(OWN_PINS) constraints.txt >$(@D)/constraints.txt \
		&& $(@D)/bin/pip install --quiet -c $(@D)/constraints.txt $(PACKAGES) && touch $@
