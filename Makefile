PYTHON ?= python3
# Packages are installed without bytecode, so that only what is imported is compiled, once.
unexport PYTHONDONTWRITEBYTECODE
BIN = .venv/bin
UV = $(BIN)/uv
TESTING = pytest pytest-timeout hypothesis safetensors numpy setuptools typer rich jinja2 peft
VERSIONS = 2.9 2.11 2.16
# What must hold on every supported torch, and the least that touches each of its private parts.
CORE = $(addprefix tests/,gpu runtime/test_model_cases.py runtime/test_pipeline_cases.py \
	runtime/test_measuring.py mesh/test_calibration.py capture/test_masks.py ir passes checkpoint \
	comm/test_collectives.py comm/test_nccl_rules.py compile_backend/test_backend.py)
SHORT = $(addprefix tests/gpu/test_parity.py::test_,bf16_is_as_near_to_fp32_as_one_process_in_bf16 \
	a_meta_model_starts_the_same_in_every_layout the_compile_backend 'compiled[2]' \
	'resuming_with_dropout_is_exact[2]') \
	tests/runtime/test_model_cases.py::test_a_gradient_that_autograd_must_copy_stays_sharded
PYTEST = pytest -q
CASES = -m 'not exhaustive'

.PHONY: demo lint test test-commands test-frameworks test-examples test-installs test-torchrec test-xla test-all \
	test-gpu $(VERSIONS:%=test-torch-%) $(VERSIONS:%=test-short-%) bench bench-all bench-torchrec \
	bench-gpu bench-sweep

# uv is faster, but of pip's settings it is told only where local wheels are. So it is a choice.
INSTALLER = pip
INSTALL_pip = $(BIN)/pip install --quiet --no-compile
INSTALL_uv = $(INSTALL_pip) -c constraints.txt uv && \
	$(UV) pip install --quiet --python .venv $(PIP_FIND_LINKS:%=--find-links=%)
.venv/ready: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL_$(INSTALLER)) -c constraints.txt -e '.[train,lora,tensorboard,trl,lightning,dev]'
	touch $@

demo: .venv/ready
	@$(BIN)/python examples/demo.py

# Two workers, so that one computes while the other waits for a compiler or a timeout.
test: .venv/ready
	$(BIN)/$(PYTEST) $(CASES) -n 2 --dist worksteal

test-commands: .venv/ready
	$(BIN)/$(PYTEST) $(CASES) -n 2 --dist loadfile tests/cli/test_*commands.py tests/project

FRAMEWORKS = $(patsubst %,tests/integrations/test_%.py,trainer trl lightning accelerate stock_frameworks)
test-frameworks: .venv/ready
	$(BIN)/$(PYTEST) $(CASES) -n 2 --dist worksteal $(FRAMEWORKS)

test-all: CASES =
test-all: lint test test-commands test-frameworks test-torchrec test-xla $(VERSIONS:%=test-torch-%)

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
	$(BIN)/$(PYTEST) tests/project/test_$*.py

# TorchRec asks for the GPU build of fbgemm, so its dependencies are listed here. The rest are .venv's.
SITE = -c 'import site; print(site.getsitepackages()[0])'
.venv-torchrec/ready: .venv/ready
	$(BIN)/python -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" \
		> "$$($(@D)/bin/python $(SITE))/shared.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile -c constraints.txt \
		fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 tqdm pyre-extensions
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps torchrec==1.9.2
	touch $@

# transformers and Accelerate import DeepSpeed if they find it, so it stays out of .venv.
.venv-bench/ready: .venv/ready
	$(BIN)/python -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" \
		> "$$($(@D)/bin/python $(SITE))/shared.pth"
	DS_BUILD_OPS=0 $(@D)/bin/python -m pip install --quiet --no-compile -c constraints.txt \
		deepspeed==0.20.3 matplotlib
	touch $@

ALSO = $(shell grep ^transformers constraints.txt)
.venv-2.9/ready: ALSO += torch_xla==2.9.0
.venv-2.11/ready: ALSO = transformers==5.17.0
$(VERSIONS:%=.venv-%/ready): .venv-%/ready: .venv/ready
	$(BIN)/python -m venv --without-pip $(@D)
	$(UV) pip install --quiet --python $(@D) -e . torch==$*.0 $(ALSO) $(TESTING)
	touch $@

# timm imports torchvision, which works only beside the build of torch that it was made for. So the
# two are installed together, and torch's pin is left out.
.venv-sweep/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -v ^torch== constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --no-compile -c $(@D)/constraints.txt \
		torch==2.14.1 torchvision==0.29.1 transformers timm diffusers
	touch $@

test-torchrec: .venv-torchrec/ready
	.venv-torchrec/bin/python -m $(PYTEST) tests/integrations/test_torchrec.py

test-xla: .venv-2.9/ready
	.venv-2.9/bin/$(PYTEST) tests/integrations/test_xla.py

$(VERSIONS:%=test-torch-%): test-torch-%: .venv-%/ready
	.venv-$*/bin/$(PYTEST) -m 'not exhaustive' $(CORE)

$(VERSIONS:%=test-short-%): test-short-%: .venv-%/ready
	.venv-$*/bin/$(PYTEST) $(SHORT)

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/field.py $(FLAGS)

bench-torchrec: .venv-torchrec/ready
	.venv-torchrec/bin/python benchmarks/recommendation.py

bench-sweep: .venv-sweep/ready
	PYTHONPATH=$(CURDIR)/src .venv-sweep/bin/python benchmarks/sweep.py $(FLAGS)

bench-all: .venv-bench/ready
	@missed=0; for name in field frontier data_parallel tensor_parallel context_parallel expert_parallel \
		chunked_loss pipelines schedules compile_backend planner published checkpoints streaming reading \
		lengths trainer fault_drill; do .venv-bench/bin/python benchmarks/$$name.py || missed=1; done; exit $$missed
