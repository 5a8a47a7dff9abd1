PYTHON ?= python3
FRAMEWORK ?= pytorch
PRECISION ?= fp32
DATA_DIR ?= ~/data
TEST_WORKERS ?= 2

BIN := .venv/bin
PINS := constraints.txt setup.cfg
QUICKSTART := experiments/quickstart
ALL_EXTRAS := pytorch,jax,data,loadgen,s3,gcs,tensorboard,wandb,peer,dev

ifeq ($(filter pytorch jax,$(FRAMEWORK)),)
$(error FRAMEWORK must be pytorch or jax, not '$(FRAMEWORK)')
endif

.PHONY: run install test test-gpu lint tpu-env image-check

# Trains the AdamW baseline to the target, and writes a report of every such run so far.
run: .venv/.has-$(FRAMEWORK)
	$(BIN)/timetrial run --framework=$(FRAMEWORK) --precision=$(PRECISION) --workload=sotu_lm \
		--submission_path=adamw --tuning_ruleset=self --rng_seed=0 --data_dir='$(DATA_DIR)' \
		--experiment_dir=$(QUICKSTART) --experiment_name=adamw_$(FRAMEWORK)_$(PRECISION) --overwrite
	$(BIN)/timetrial score --submission_directory=$(QUICKSTART) --output_dir=experiments/quickstart_report

install: .venv/.has-all

test: .venv/.has-all
	$(BIN)/pytest -n $(TEST_WORKERS) --dist=worksteal

test-gpu: .venv/.has-all
	$(BIN)/pytest --gpu -m gpu

# mypy needs the tree under its import name.
lint: .venv/.has-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && ln -s "$$PWD" "$$scratch/timetrial" \
		&& cd "$$scratch" && "timetrial/$(BIN)/mypy" --config-file timetrial/pyproject.toml \
		$(addprefix -p timetrial.,benchmarks common datasets runners scoring submissions workloads)

# With libtpu installed, every JAX program looks for a TPU, so it gets an environment of its own.
tpu-env: .venv-tpu/.has-tpu

image-check:
	docker/check-image

%/bin/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "timetrial needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv $*

.PRECIOUS: %/bin/python

.venv/.has-all: $(PINS) | .venv/bin/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$(ALL_EXTRAS)]'
	touch $@ .venv/.has-pytorch .venv/.has-jax

.venv/.has-%: $(PINS) | .venv/bin/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@

.venv-tpu/.has-tpu: $(PINS) | .venv-tpu/bin/python
	.venv-tpu/bin/pip install --quiet -c constraints.txt -e '.[tpu]'
	touch $@
