"""What the client, the wire and the server add to the model's time, by kind of input."""

import asyncio
import statistics
import subprocess
import sys
import time

import numpy as np
from PIL import Image

from pi0_client import AsyncPolicyClient, Chunk, PolicyClient
from testkit import modelled, reference
from testkit.server_process import ServerProcess

REPEATS = 200


def import_seconds() -> float:
    script = (
        "import time; t = time.perf_counter(); import pi0_client; print(time.perf_counter() - t)"
    )
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(7)
    )


def added_ms(started: float, chunk: Chunk) -> float:
    return 1e3 * (time.perf_counter() - started) - chunk.timings.model_ms


def blocking(address: str, observation: dict, **options: int) -> list[float]:
    with PolicyClient(address, **options) as client:
        return [added_ms(time.perf_counter(), client.infer(**observation)) for _ in range(REPEATS)]


async def from_asyncio(address: str, observation: dict) -> list[float]:
    async with AsyncPolicyClient(address) as client:
        return [
            added_ms(time.perf_counter(), await client.infer(**observation)) for _ in range(REPEATS)
        ]


def report(label: str, added: list[float]) -> None:
    p50, p99 = np.percentile(added[1:], [50, 99])  # the first one connects
    print(f"{label:<34} adds {p50:5.2f} ms at p50, {p99:5.2f} at p99")


def main() -> None:
    print(f"import pi0_client: {import_seconds():.3f} s")
    case = reference.cases("lerobot_pi0")["all_cameras"]

    def sized(width: int, height: int) -> dict:
        frames = (
            np.array(Image.fromarray(f).resize((width, height))) for f in case.images.values()
        )
        return case.observation | {"images": dict(zip(case.images, frames, strict=True))}

    def measure(address: str) -> None:
        report("3 raw 224 px frames", blocking(address, case.observation))
        report("the same, from asyncio", asyncio.run(from_asyncio(address, case.observation)))
        report("the same, as JPEG", blocking(address, case.observation, jpeg_quality=90))
        for width, height in ((128, 128), (640, 480), (1920, 1080)):
            report(f"3 raw frames of {width}x{height}", blocking(address, sized(width, height)))
        report("the same, as JPEG", blocking(address, sized(1920, 1080), jpeg_quality=90))

    print("With a zero-time engine, which leaves the cores and their caches free, as a GPU does:")
    with ServerProcess(command=modelled.command("zero")) as server:
        measure(server.address)
    print("The same, with openpi's resize rule:")
    with ServerProcess(
        command=modelled.command("zero"), env={"RESIZE": "pillow_bilinear"}
    ) as server:
        for width, height in ((640, 480), (1920, 1080)):
            report(
                f"3 raw frames of {width}x{height}", blocking(server.address, sized(width, height))
            )
    print("With a tiny model that runs on the same cores:")
    flags = (
        "--checkpoint",
        reference.checkpoint("lerobot_pi0"),
        "--tokenizer",
        reference.TOKENIZER,
    )
    with ServerProcess(*flags, *sys.argv[1:]) as server:
        measure(server.address)


if __name__ == "__main__":
    main()
