PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
MODEL ?= --example segment
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: serve serve-sam2 test test-unit test-gpu test-image soak soak-short fuzz lint docs bench bench-faults bench-peer-faults bench-sam2 bench-transform compat clean bytecode

serve: $(VENV)/.serve  ## Serve the segment example, or MODEL=folder
	$(BIN)/stoker serve $(MODEL)

serve-sam2: $(VENV)/.transformers  ## Serve SAM 2; the first start downloads 150 MB
	$(BIN)/stoker serve --example sam2

test: bytecode  ## Every test that needs no GPU
	$(BIN)/pytest -m "not gpu and not image" --numprocesses 3 --dist loadfile $(ARGS)

test-unit: $(VENV)/.dev  ## Only the quick tests, which start no server
	$(BIN)/pytest tests/unit $(ARGS)

test-gpu: $(VENV)/.dev  ## The same promises on a real GPU; skips without one
	$(BIN)/pytest -m gpu tests/gpu $(ARGS)
	$(BIN)/python -m benchmarks.replacement

test-image: $(VENV)/.dev  ## Build the image and run it; docs/container.md lists what this needs
	$(BIN)/pytest -m image tests/image $(ARGS)

soak: $(VENV)/.dev  ## 20 minutes of overlapping faults, then 10 of handlers with helpers
	$(BIN)/python -m tests.soak $(ARGS)
	$(BIN)/python -m tests.soak.helpers

soak-short: $(VENV)/.dev  ## A minute and a half of the same
	$(BIN)/python -m tests.soak --seconds 60 --least-requests 500 --least-faults 20 $(ARGS)
	$(BIN)/python -m tests.soak.helpers --seconds 30 --least-requests 500 --least-cancellations 25

fuzz: $(VENV)/.fuzz  ## Each of our parsers under atheris for 30 s, or ARGS="--seconds N TARGET"
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/hadolint Dockerfile
	shellcheck build_and_push.sh image/entrypoint.sh .ci/run

docs: $(VENV)/.serve  ## Write the docs' tables of settings and log events
	$(BIN)/python docs/generate.py

bench: bytecode $(VENV)-peers/.installed  ## Speed beside the peers; DEVICE=cuda for a GPU
	$(BIN)/python -m benchmarks.speed --peers-venv $(VENV)-peers --device $(DEVICE) $(ARGS)

bench-faults: bytecode  ## How fast the server recovers from each fault
	$(BIN)/python -m benchmarks.faults $(ARGS)

bench-peer-faults: bytecode $(VENV)-peers/.installed  ## The same faults, beside the peers
	$(BIN)/python -m benchmarks.peer_faults --peers-venv $(VENV)-peers $(ARGS)

bench-sam2: $(VENV)/.dev  ## SAM 2's memory over 30 large images
	$(BIN)/python -m benchmarks.sam2_memory $(ARGS)

bench-transform: $(VENV)/.dev  ## Batch transform's memory and time, and its output under kills
	$(BIN)/python -m benchmarks.transform $(ARGS)

compat: $(VENV)-compat/.installed  ## The same handlers on real TorchServe and on Stoker; needs Java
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

$(VENV)-peers/.installed: benchmarks/peers/requirements.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

# An environment of its own, since torchvision needs the build of torch that it was made for.
$(VENV)-compat/.installed: compat/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@
