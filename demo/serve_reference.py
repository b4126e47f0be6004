"""Serve a tiny π0 with random weights, and let three clients ask it for chunks at once."""

import asyncio
import statistics
import time

from pi0_client import AsyncPolicyClient
from tests import reference
from tests.server_process import ServerProcess

CHUNKS = 10


async def robot(address: str, case: reference.Case) -> None:
    latencies = []
    async with AsyncPolicyClient(address) as client:
        for _ in range(CHUNKS):
            started = time.perf_counter()
            chunk = await client.infer(case.images, case.state, case.prompt, noise=case.noise)
            latencies.append(1e3 * (time.perf_counter() - started))
    print(
        f"{case.prompt.strip()!r}, {len(case.images)} cameras: {CHUNKS} chunks of "
        f"{chunk.actions.shape}, {statistics.median(latencies):.0f} ms each, "
        f"{case.error(chunk.actions):.2%} from LeRobot's actions"
    )


async def fleet(address: str) -> None:
    cases = reference.cases("lerobot_pi0")
    names = ("all_cameras", "resize", "missing_camera")
    await asyncio.gather(*(robot(address, cases[name]) for name in names))


if __name__ == "__main__":
    print(__doc__, flush=True)
    checkpoint = reference.checkpoint("lerobot_pi0")
    flags = ("--checkpoint", checkpoint, "--tokenizer", reference.TOKENIZER, "--no-compile")
    with ServerProcess(*flags, echo=True) as server:
        asyncio.run(fleet(server.address))
