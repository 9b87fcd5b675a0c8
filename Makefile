PYTHON ?= python3
BIN = .venv/bin
UV = $(BIN)/uv
TESTING = pytest pytest-timeout hypothesis safetensors numpy setuptools
# What must hold on every supported torch.
CORE = $(addprefix tests/test_,model_cases.py pipeline_cases.py masks.py products.py \
	checkpoints.py collectives.py backend.py)

.PHONY: demo test lint test-examples test-installs test-torchrec test-xla test-torch-2.9 \
	test-torch-2.16 bench bench-all bench-torchrec test-gpu bench-gpu

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[train,lora,dev]'
	touch $@

demo: .venv/ready
	$(BIN)/shardweave train --ranks 2 --output runs/demo

test: .venv/ready
	$(BIN)/pytest -q

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For a GPU host, with the Python that it has. Nothing is installed or fetched.
test-gpu:
	PYTHONPATH=$(CURDIR)/src $(PYTHON) -m pytest -q -ra -p no:cacheprovider tests/gpu --nccl $(FLAGS)

bench-gpu:
	PYTHONPATH=$(CURDIR)/src $(PYTHON) benchmarks/gpu.py $(FLAGS)

test-examples test-installs: test-%: .venv/ready
	$(BIN)/pytest -q tests/ecosystem/test_$*.py

# TorchRec asks for the GPU build of fbgemm, so its dependencies are listed here.
.venv-torchrec/ready: .venv/ready
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -c constraints.txt -e . $(TESTING) \
		fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 tqdm pyre-extensions
	$(@D)/bin/pip install --quiet --no-deps torchrec==1.9.2
	touch $@

.venv-2.9/ready: ALSO = torch_xla==2.9.0
.venv-2.9/ready .venv-2.16/ready: .venv-%/ready: .venv/ready
	$(PYTHON) -m venv --without-pip $(@D)
	$(UV) pip install --quiet --python $(@D) -e . torch==$*.0 $(ALSO) $(TESTING) \
		$$(grep ^transformers constraints.txt)
	touch $@

test-torchrec: .venv-torchrec/ready
	.venv-torchrec/bin/pytest -q tests/ecosystem/test_torchrec.py

test-xla: .venv-2.9/ready
	.venv-2.9/bin/pytest -q tests/ecosystem/test_xla.py

test-torch-2.9 test-torch-2.16: test-torch-%: .venv-%/ready
	.venv-$*/bin/pytest -q $(CORE)

bench: .venv/ready
	$(BIN)/python benchmarks/data_parallel.py

bench-torchrec: .venv-torchrec/ready
	.venv-torchrec/bin/python benchmarks/recommendation.py

bench-all: .venv/ready
	@missed=0; for name in data_parallel pipelines schedules compile_backend planner checkpoints \
		fault_drill; do $(BIN)/python benchmarks/$$name.py || missed=1; done; exit $$missed
