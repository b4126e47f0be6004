import asyncio
import contextlib
import dataclasses
import itertools
import json
import math
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
import uvloop
from hypothesis import settings
from safetensors.torch import load_file, save_file

from pi0_client.control import pace
from pi0_model.checkpoint.load import open_checkpoint
from pi0_server.access.access import Access
from pi0_server.catalog import catalog, updater
from pi0_server.fleet.holds import Holds
from pi0_server.policies.loading import CheckpointLoader
from pi0_server.server import Server
from pi0_server.settings import Settings
from testkit import reference
from testkit.loading import load_policy
from testkit.modelled import GivenLoader
from testkit.policies_file import PoliciesFile
from testkit.waiting import wait_until

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["HF_HUB_OFFLINE"] = "1"  # a test that wants a download serves it from loopback
if not torch.cuda.is_available():  # before any test imports Triton, which reads it only then
    os.environ["TRITON_INTERPRET"] = "1"

# Side files of published checkpoints, which are not ours to redistribute.
REAL_FILES = Path(os.environ.get("REAL_FILES", Path(__file__).parents[2] / "shared" / "real-files"))
needs_real_files = pytest.mark.skipif(not REAL_FILES.is_dir(), reason="REAL_FILES is not a folder")


class EditableCheckpoint:
    def __init__(self, name, folder):
        self._name = name
        self.folder = shutil.copytree(reference.checkpoint(name), folder)

    @contextlib.contextmanager
    def json(self, name="config.json"):
        document = json.loads((self.folder / name).read_text())
        yield document
        (self.folder / name).write_text(json.dumps(document))

    @contextlib.contextmanager
    def step(self, name):
        after = name.startswith(("unnormalizer", "absolute"))
        with self.json(f"policy_{'post' if after else 'pre'}processor.json") as processor:
            yield next(step for step in processor["steps"] if step["registry_name"] == name)

    @contextlib.contextmanager
    def tensors(self, pattern="model.safetensors"):
        (path,) = self.folder.glob(pattern)
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        yield tensors
        save_file(tensors, path)

    def write_recipe(self, **values):
        (self.folder / "recipe.json").write_text(json.dumps(values))

    def open(self, **options):
        return open_checkpoint(str(self.folder), **reference.extras(self._name) | options)


@pytest.fixture
def editable(tmp_path):
    numbers = itertools.count()
    return lambda name="lerobot_pi0": EditableCheckpoint(name, tmp_path / f"copy{next(numbers)}")


@pytest.fixture(scope="session")
def make_policy(tmp_path_factory):
    def make(name="lerobot_pi0", recipe=None, **options):
        file = tmp_path_factory.mktemp("recipe") / "recipe.json"
        file.write_text(json.dumps(recipe or {}))
        options = {
            "checkpoint": str(reference.checkpoint(name)),
            **reference.extras(name),
            "device": "cpu",
        } | options
        return load_policy(Settings(recipe=file, **options))

    return make


@pytest.fixture(scope="session")
def policy(make_policy):
    return make_policy(recipe={"rope_frequencies": "exact"}, max_batch=4)


@pytest.fixture(scope="session")
def case():
    """An observation for `policy`, with LeRobot's answer."""
    return reference.cases("lerobot_pi0")["all_cameras"]


@pytest.fixture(scope="session")
def serve():
    """Run a real server, on real sockets, on a thread of this process."""
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def start(settings, loader, port, access, recorder):
        server = Server(settings, access, recorder, Holds())
        await server.listen("127.0.0.1", port, 0, 0)
        server.task = asyncio.create_task(server.run(lambda: loader))
        return server

    async def stop(server):
        server.task.cancel()
        await asyncio.wait([server.task])

    @contextlib.contextmanager
    def serving(policy=None, port=0, access=None, recorder=None, loader=None, **settings):
        """`policy` may be a function that loads it. With none, `settings` say what to load."""
        if policy:
            settings["checkpoint"] = "given"
            loader = GivenLoader(policy if callable(policy) else lambda: policy)
        settings, loader = Settings(device="cpu", **settings), loader or CheckpointLoader("cpu")
        server = asyncio.run_coroutine_threadsafe(
            start(settings, loader, port, access or Access(), recorder), loop
        ).result()
        try:
            if not callable(policy):
                wait_until(lambda: server.task.done() or server._probes.passing["/readyz"])
                if server.task.done():
                    server.task.result()
            yield server
        finally:
            asyncio.run_coroutine_threadsafe(stop(server), loop).result()

    yield serving
    loop.call_soon_threadsafe(loop.stop)  # or its timers would fire while Python shuts down
    thread.join()


@pytest.fixture(scope="session")
def server(serve, policy):
    with serve(policy) as running:
        yield running


@pytest.fixture
def policies(tmp_path, monkeypatch):
    """A file for `serve(policies=policies.path)`, whose changes the server sees quickly."""
    monkeypatch.setattr(updater, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(catalog, "CONNECT_SECONDS", 0.2)
    return PoliciesFile(tmp_path / "policies.json")


class HeldEngine:
    """The real engine, behind a gate that a test can close, and with failures on demand."""

    def __init__(self, engine):
        self._engine = engine
        self.gate = threading.Event()
        self.gate.set()
        self.batches = []
        self.failures = []
        self.device_is_dead = False
        self.cost_by_batch = None

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def cost(self, batch, *shape):
        return self.cost_by_batch(batch) if self.cost_by_batch else self._engine.cost(batch, *shape)

    def run(self, items):
        self.batches.append(len(items))
        assert self.gate.wait(60)
        if self.failures:
            raise self.failures.pop()
        return self._engine.run(items)

    def check_device(self):
        if self.device_is_dead:
            raise RuntimeError("CUDA error: an illegal memory access")


@pytest.fixture
def held(serve, policy):
    engine = HeldEngine(policy.engine)
    with serve(dataclasses.replace(policy, engine=engine)) as running:
        running.engine = engine
        yield running
        engine.gate.set()


@pytest.fixture
def unpaced(monkeypatch):
    """A Controller may tick as fast as it likes. tests/client/control checks the pace."""
    monkeypatch.setattr(pace, "_JITTER_TICKS", math.inf)
