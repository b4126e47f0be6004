"""The checks and timings for a GPU, with no network and no server dependencies."""

import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

CHECKOUT = Path(__file__).parents[2]
# It runs from a checkout that is not installed.
sys.path[:0] = [str(CHECKOUT / part) for part in ("model", "client", "proto", "server")]

if not find_spec("grpc"):
    # The reference cases need only `pi0_client.frames`, but the package's __init__ imports gRPC.
    sys.modules["pi0_client"] = ModuleType("pi0_client")
    sys.modules["pi0_client"].__path__ = [str(CHECKOUT / "client/pi0_client")]
