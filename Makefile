PYTHON ?= python3
BIN := .venv/bin
PLUGINS := examples/filter plugins/ascend plugins/mpi plugins/nvidia plugins/rocm
PROTOS := $(wildcard protos/uniorch/v1/*.proto)
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: setup demo test pytest bench gpu lint protos

# Where Python may not write bytecode, as in many containers, each process would compile the source anew.
setup: .venv/.installed
	@$(BIN)/python -m compileall -q protos services gateway plugins tests/support

.venv/.installed: pyproject.toml constraints.txt $(PLUGINS:=/pyproject.toml)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' $(addprefix --editable ,$(PLUGINS))
	touch $@

demo: setup
	$(BIN)/python examples/smollm2/make_chats.py
	$(BIN)/uniorch train examples/smollm2/job.yaml --cluster examples/unequal-cpus.yaml --output $(DEMO)
	$(BIN)/uniorch eval $(DEMO) --cluster examples/unequal-cpus.yaml
	$(BIN)/uniorch generate $(DEMO) 'What does os.rmdir do?' --max-new-tokens 128

test: lint pytest

pytest: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

bench: setup
	$(BIN)/python -m benchmarks --plots docs/img $(if $(DATA),--data '$(DATA)') $(ONLY)

# No setup: that would fetch PyPI's torch, and this needs the vendor's, which is in $(PYTHON).
gpu:
	@$(PYTHON) benchmarks/gpu/launch.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Code from this old generator loads on protobuf 4.25 and everything since. The newest one's loads only on the newest.
protos: .protoc/bin/python
	$< -m grpc_tools.protoc -Iprotos --python_out=protos --pyi_out=protos --grpc_python_out=protos $(PROTOS)
	grep -L '^class ' protos/uniorch/v1/*_pb2_grpc.py | xargs -r rm

.protoc/bin/python:
	$(PYTHON) -m venv .protoc
	.protoc/bin/pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
