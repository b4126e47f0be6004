PYTHON_VERSION := $(file < .python-version)
PYTHON ?= python$(PYTHON_VERSION)
# The oldest supported client dependencies have wheels for Python 3.10 and 3.11.
FLOOR_PYTHON ?= PYENV_VERSION=3.10 python3.10
BIN := .venv/bin
FLOOR := .venv-floor/bin
STUBS ?= proto
# The tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo environments test test-slow test-kernels test-lerobot test-ros lint benchmark stubs check-stubs check-floor check-image pins

demo: .venv/server-installed
	$(BIN)/pi0-demo

environments: .venv/dev-installed .venv-lerobot/installed .venv-floor/installed .venv-ros/installed

test: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow

# Compiles every candidate kernel for each kind of GPU, with the newest Triton and torch 2.11's.
test-kernels: .venv/dev-installed build/oldest-triton/installed
	PYTHONPATH=build/oldest-triton $(BIN)/pytest -m oldest_triton tests/model/backends/triton & \
		$(BIN)/pytest --numprocesses 2 -m kernels tests/model/backends/triton; \
		newest=$$?; wait $$! && exit $$newest

# Trains with LeRobot's own code, serves the result, and runs LeRobot's commands on the plug-in.
# gym-aloha needs EGL: Debian's libegl1 and libegl-mesa0. `make test` skips these.
test-lerobot: .venv/dev-installed .venv-lerobot/installed
	LEROBOT_PYTHON="$(CURDIR)/.venv-lerobot/bin/python" \
		$(BIN)/pytest --numprocesses 2 --dist loadfile tests/with_lerobot
	LEROBOT_PYTHON="$(CURDIR)/.venv-lerobot/bin/python" \
		$(BIN)/pytest --numprocesses 2 -m lerobot_command tests/docs

# The ROS 2 node. It needs `unshare` and `ip`, for a network namespace. `make test` skips these.
test-ros: .venv/dev-installed .venv-ros/installed
	ROS_PYTHON="$(CURDIR)/.venv-ros/bin/python" $(BIN)/pytest tests/with_ros

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/dev-installed .venv-lerobot/installed .venv-ros/installed .venv-openvino/installed
	$(BIN)/python -m benchmarks.around_engine
	$(BIN)/python -m benchmarks.round_trip
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python -m benchmarks.updates
	$(BIN)/python -m benchmarks.delay
	$(BIN)/python -m benchmarks.networks
	$(BIN)/python -m benchmarks.operations
	$(BIN)/python -m benchmarks.loading
	$(BIN)/python -m benchmarks.many_policies
	$(BIN)/python -m benchmarks.robot_tools
	$(BIN)/python -m benchmarks.openvino_peer .venv-openvino/bin/python
	$(BIN)/python -m benchmarks.full_size_server --int8 --lerobot-python .venv-lerobot/bin/python

stubs: .venv-floor/installed
	PATH="$(CURDIR)/$(FLOOR):$$PATH" python -m grpc_tools.protoc -Ipi0_proto=proto/pi0/v1 \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) \
		--mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) pi0_proto/policy.proto
	PATH="$(CURDIR)/$(FLOOR):$$PATH" python -m grpc_tools.protoc -Ipi0_proto=proto/pi0/v1 \
		--python_out=$(STUBS) --mypy_out=quiet:$(STUBS) pi0_proto/recording.proto

check-stubs:
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) stubs STUBS=build/stubs
	for file in build/stubs/pi0_proto/*; do diff -u "proto/pi0_proto/$${file##*/}" "$$file" || exit 1; done

# The base install and openpi's client, on the oldest dependencies, against a current server.
check-floor: .venv/dev-installed .venv-floor/installed
	$(FLOOR)/pip install --quiet --constraint requirements/floor.txt .
	! $(FLOOR)/python -c "import torch" 2>/dev/null
	CLIENT_PYTHON="$(CURDIR)/$(FLOOR)/python" $(BIN)/pytest tests/client/test_install.py \
		tests/docs/test_python.py::test_a_robots_sample_moves_it \
		tests/server/endpoints/test_openpi_port.py::test_openpis_own_client_gets_openpis_actions

# The Dockerfile's own steps, without Docker. `python` must be the image's version.
check-image: .venv/dev-installed
	rm -rf build/image
	$(BIN)/python -m tests.deployment.image build/image

# One file serves both processors.
PINS = uv pip compile pyproject.toml --extra server --no-header --no-annotate \
	--python-version $(PYTHON_VERSION) --python-platform
pins:
	mkdir -p build
	$(PINS) x86_64-manylinux_2_28 > build/pins.txt
	$(PINS) aarch64-manylinux_2_28 | diff build/pins.txt -
	echo '# Every package in the image. `make pins` writes this file.' \
		| cat - build/pins.txt > docker/requirements.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/server-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[server]"
	touch $@

.venv/dev-installed: pyproject.toml requirements/dev.txt requirements/openpi.txt | $(BIN)/python
	$(BIN)/pip install --editable ".[server]" --requirement requirements/dev.txt
	$(BIN)/pip install --no-deps --requirement requirements/openpi.txt
	touch $@ .venv/server-installed

.venv-floor/installed: requirements/floor.txt requirements/openpi.txt
	$(FLOOR_PYTHON) -m venv .venv-floor
	$(FLOOR)/pip install --quiet --requirement requirements/floor.txt \
		--requirement requirements/openpi.txt
	touch $@

build/oldest-triton/installed: | $(BIN)/python
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) triton==3.6.0
	touch $@

.venv-openvino/installed: requirements/openvino.txt
	$(PYTHON) -m venv .venv-openvino
	.venv-openvino/bin/pip install --quiet --requirement requirements/openvino.txt
	touch $@

.venv-lerobot/installed: requirements/lerobot.txt pyproject.toml client/lerobot/pyproject.toml
	PYENV_VERSION=3.12 python3.12 -m venv .venv-lerobot
	.venv-lerobot/bin/pip install --quiet --requirement requirements/lerobot.txt \
		--editable . --editable client/lerobot
	touch $@

.venv-ros/installed: requirements/ros.txt pyproject.toml client/ros2/setup.py
	$(PYTHON) -m venv .venv-ros
	.venv-ros/bin/pip install --quiet --requirement requirements/ros.txt \
		--editable . --editable client/ros2
	touch $@
