PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
MODEL ?= --example segment
WHEELS ?= build/wheels
REPORT ?= build/gpu-report.md
# The image's own, for the simulated GPU. To try another, give it with a new CUDA_VENV.
CUDA_TORCH ?= $(shell sed -n 's/^ARG TORCH_PACKAGES="\(.*\)"/\1/p' Dockerfile)
CUDA_VENV ?= $(VENV)-cuda
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
SHORT_SOAK := --seconds 60 --least-requests 500 --least-faults 20
CUDA_TESTS := $(sort $(wildcard tests/gpu/test_*.py) $(shell grep -rlE 'mark.cuda|either_device' --include='test_*.py' tests))
FLOOR_TESTS := tests/unit tests/integration/front/test_open_inference.py tests/integration/handler/test_migration.py

.PHONY: serve serve-sam2 test test-unit test-floors test-cuda test-gpu gpu-wheels test-image test-kubernetes soak soak-short fuzz lint docs protos bench bench-codecs bench-faults bench-grpc bench-many-models bench-openai bench-peer-faults bench-replacement bench-sam2 bench-sessions bench-starts bench-transform compat clean bytecode

serve: $(VENV)/.serve  ## Serve the segment example, or MODEL=folder
	$(BIN)/stoker serve $(MODEL)

serve-sam2: $(VENV)/.transformers  ## Serve SAM 2; the first start downloads 150 MB
	$(BIN)/stoker serve --example sam2

# The files go in order, so that the quick unit tests come last and no process is left to end alone.
test: bytecode $(VENV)-triton/.installed  ## Every test that needs no GPU
	TRITON_PYTHON=$(VENV)-triton/bin/python $(BIN)/pytest -m "not cuda and not gpu and not image" --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

test-unit: $(VENV)/.dev  ## Only the quick tests, which start no server
	$(BIN)/pytest tests/unit $(ARGS)

test-floors: $(VENV)-floors/.installed  ## The quick tests and a few servers, on the lowest versions allowed
	$(VENV)-floors/bin/python -m compileall -q container handler infra
	$(VENV)-floors/bin/pytest -m "not cuda and not gpu" --numprocesses 2 --dist loadfile $(FLOOR_TESTS) $(ARGS)

test-cuda: $(CUDA_VENV)/.installed  ## The GPU tests and a minute of the soak, on a simulated GPU
	$(CUDA_VENV)/bin/python -m compileall -q container handler infra
	$(CUDA_VENV)/bin/pytest -m cuda --numprocesses 2 --dist loadfile $(CUDA_TESTS) $(ARGS)
	$(CUDA_VENV)/bin/python -m tests.soak --simulated-gpu $(SHORT_SOAK)

test-gpu:  ## The tests and timings on a real GPU, with PYTHON's own torch and no network
	$(PYTHON) -m tests.gpu $(REPORT) --wheels $(WHEELS) $(ARGS)

gpu-wheels:  ## What test-gpu needs. PYTHON must be the version that the GPU's machine has
	$(PYTHON) -m pip wheel --quiet --wheel-dir $(WHEELS) --constraint constraints.txt --requirement tests/gpu/requirements.txt

test-image: $(VENV)/.dev  ## Build the image and run it; needs root, podman, runc, debootstrap and docker-registry
	$(BIN)/pytest -m image tests/image $(ARGS)

test-kubernetes: $(VENV)/.dev $(VENV)-kubernetes/.installed  ## The chart and KServe's runtime, on a real API server; needs micromamba
	PATH="$(abspath $(VENV))-kubernetes/bin:$$PATH" $(BIN)/pytest tests/kubernetes $(ARGS)

soak: $(VENV)/.dev  ## 20 minutes of overlapping faults, 10 of handlers with helpers or state, 5 of sessions, 1,000 loads and unloads, and new histories
	$(BIN)/python -m tests.soak $(ARGS)
	$(BIN)/python -m tests.soak.handlers
	$(BIN)/python -m tests.soak.sessions
	$(BIN)/python -m tests.soak.many_models
	RANDOM_HISTORIES=5000 $(BIN)/pytest tests/unit/pool/test_*_machine.py

soak-short: $(VENV)/.dev  ## Two minutes of the same
	$(BIN)/python -m tests.soak $(SHORT_SOAK) $(ARGS)
	$(BIN)/python -m tests.soak.handlers --seconds 30 --least-requests 500 --least-cancellations 25
	$(BIN)/python -m tests.soak.sessions --seconds 20 --least-requests 200

fuzz: $(VENV)/.fuzz  ## Each of our parsers under atheris for 30 s, or ARGS="--seconds N TARGET"
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/hadolint Dockerfile
	shellcheck build_and_push.sh image/*.sh image/*/*.sh .ci/run

docs: $(VENV)/.serve  ## Write the reference's commands, settings, log events and metrics
	$(BIN)/python docs/generate.py

protos: $(VENV)/.dev  ## Compile the .proto files, after an edit to one
	cd container/stoker/grpc/protos && $(abspath $(BIN))/python -m grpc_tools.protoc -I. -odescriptors.binpb *.proto

bench: bytecode $(VENV)-peers/.installed  ## Speed beside the peers; DEVICE=cuda for a GPU
	$(BIN)/python -m benchmarks.speed --peers-venv $(VENV)-peers --device $(DEVICE) $(ARGS)

bench-grpc: bytecode $(VENV)-peers/.installed  ## Small gRPC requests, beside TorchServe
	$(BIN)/python -m benchmarks.grpc_calls --peers-venv $(VENV)-peers $(ARGS)

bench-faults: bytecode  ## How fast the server recovers from each fault
	$(BIN)/python -m benchmarks.faults $(ARGS)

bench-peer-faults: bytecode $(VENV)-peers/.installed  ## The same faults, beside the peers
	$(BIN)/python -m benchmarks.peer_faults --peers-venv $(VENV)-peers $(ARGS)

bench-replacement: $(CUDA_VENV)/.installed  ## Replacing a worker, on a simulated GPU whose context takes 2 s
	$(CUDA_VENV)/bin/python -m tests.gpu.simulated --context-ms 2000 -- \
		$(CUDA_VENV)/bin/python -m benchmarks.replacement --rounds 3 $(ARGS)

bench-starts: $(CUDA_VENV)/.installed  ## The gist of bench-replacement, and a stored compile cache
	$(CUDA_VENV)/bin/python -m compileall -q container handler infra
	$(MAKE) bench-replacement ARGS="--quick --rounds 2 --models forward meta peft sam2"
	$(CUDA_VENV)/bin/python -m benchmarks.compile_cache

bench-codecs: $(VENV)/.dev  ## The codecs' time and memory, at the usual size and ten times that
	$(BIN)/python -m benchmarks.codecs $(ARGS)

bench-many-models: bytecode $(VENV)-peers/.installed  ## 50 small models, beside TorchServe
	$(BIN)/python -m benchmarks.many_models --peers-venv $(VENV)-peers $(ARGS)

bench-openai: bytecode $(VENV)-peers/.installed  ## Chats and embeddings through OpenAI's client, beside LitServe
	$(BIN)/python -m benchmarks.openai_routes --peers-venv $(VENV)-peers $(ARGS)

bench-sam2: $(VENV)/.dev  ## SAM 2's memory over 30 large images
	$(BIN)/python -m benchmarks.sam2_memory $(ARGS)

bench-sessions: bytecode  ## Handlers that wait, and 500 clicks on SAM 2 with recycles
	$(BIN)/python -m benchmarks.sessions $(ARGS)

bench-transform: $(VENV)/.dev  ## Batch transform's memory and time, and its output under kills
	$(BIN)/python -m benchmarks.transform $(ARGS)

compat: $(VENV)-compat/.installed  ## The same handlers on the real servers and on Stoker; needs Java
	$(VENV)-compat/bin/python -m compat $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-* build dist

# As pip and the image do. An editable install may otherwise be compiled anew at every start.
bytecode: $(VENV)/.dev
	$(BIN)/python -m compileall -q container handler infra

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.transformers $(VENV)/.dev $(VENV)/.fuzz: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@ $(VENV)/.serve

$(CUDA_VENV)/.installed: pyproject.toml constraints.txt image/constraints.txt image/requirements.txt Dockerfile
	$(PYTHON) -m venv $(@D)
	sed '/^torch==/d' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt --constraint image/constraints.txt \
		$(CUDA_TORCH) --requirement image/requirements.txt --editable ".[cuda-tests]"
	@# Meta's code comes as source, and an isolated build would fetch a second torch.
	SAM2_BUILD_CUDA=0 $(@D)/bin/python -m pip install --quiet --no-build-isolation sam2==1.1.0
	touch $@

# pip cannot choose lowest versions. The tests' own packages come second, and may not move them.
$(VENV)-floors/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --resolution lowest-direct --editable .
	$(@D)/bin/uv pip freeze --quiet --python $(@D) --exclude-editable > $(@D)/floors.txt
	$(@D)/bin/uv pip install --quiet --python $(@D) --constraint $(@D)/floors.txt \
		hypothesis pytest pytest-xdist --editable ".[mms,sagemaker,torchserve]"
	touch $@

# Triton's client wants an older greenlet than gevent does.
$(VENV)-triton/.installed: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "tritonclient[grpc,http]==2.75.0"
	touch $@

$(VENV)-kubernetes/.installed:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		etcd kubernetes-client=1.34 kubernetes-server=1.34 kubernetes-helm=4
	touch $@

$(VENV)-peers/.installed: benchmarks/peers/requirements.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

# An environment of its own, since torchvision needs the build of torch that it was made for.
# The archiver comes last, since Multi Model Server's has modules of the same names.
$(VENV)-compat/.installed: compat/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	$(@D)/bin/python -m pip install --quiet --no-deps --force-reinstall \
		sagemaker-huggingface-inference-toolkit==2.6.0 torch-model-archiver==0.12.0
	touch $@
