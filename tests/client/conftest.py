import contextlib
import dataclasses

import pytest

from pi0_client import Controller
from testkit import modelled
from tests.client.arm import HZ, Arm
from tests.conftest import HeldEngine

QUICK = {8: 0.005}


@pytest.fixture
def replica(serve):
    with contextlib.ExitStack() as stack:

        def start(seconds=QUICK, port=0, **options):
            policy = modelled.modelled_policy(seconds, **options)
            engine = HeldEngine(policy.engine)
            own = stack.enter_context(contextlib.ExitStack())
            server = own.enter_context(serve(dataclasses.replace(policy, engine=engine), port))
            own.callback(engine.gate.set)
            server.engine, server.stop = engine, own.close
            return server

        yield start


@pytest.fixture
def arm():
    with contextlib.ExitStack() as stack:

        def start(*servers, hz=HZ, identity=0, **options):
            addresses = [getattr(server, "address", server) for server in servers]
            return Arm(stack.enter_context(Controller(addresses, hz, **options)), identity)

        yield start
