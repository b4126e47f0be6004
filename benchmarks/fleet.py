"""Fleets over real gRPC, against the modelled engines. Name parts to run only those."""

import asyncio
import logging
import signal
import sys
import time
from functools import partial

import grpc
import numpy as np

from benchmarks import modelled
from pi0_client import Controller
from pi0_client.load import most_robots, run_load
from pi0_proto import policy_pb2 as pb
from tests import reference, wire
from tests.server_process import ServerProcess

HZ = 50


def capacity() -> None:
    """Robots replan every 25 of 50 steps."""
    for model, start in (("h100", 22), ("serial", 8)):
        with ServerProcess(command=modelled.command(model)) as server:
            load = partial(run_load, [server.address], hz=HZ)
            most, _ = most_robots(partial(load, seconds=8), start, limit=start + 6)
            print(f"{model}, at its most: {load(most, seconds=30)}")
            print(f"{model}, at twice that: {load(2 * most, seconds=30)}")


def overhead() -> None:
    """The server's own cost. Controllers share its two cores, so bare streams find its ceiling."""
    request = wire.request_for(reference.cases("lerobot_pi0")["all_cameras"])
    request.ClearField("noise")
    message, streams, seconds = request.SerializeToString(), 200, 10

    async def robot(address: str, until: float) -> int:
        async with grpc.aio.insecure_channel(
            address, [("grpc.use_local_subchannel_pool", 1)]
        ) as channel:
            call = channel.stream_stream(
                "/pi0.v1.PolicyService/Infer", None, pb.InferResponse.FromString
            )()
            chunks = 0
            while time.monotonic() < until:
                await call.write(message)
                chunks += (await call.read()).HasField("chunk")
            return chunks

    async def flat_out(address: str) -> None:
        started = time.monotonic()
        chunks = await asyncio.gather(*(robot(address, started + seconds) for _ in range(streams)))
        rate = sum(chunks) / (time.monotonic() - started)
        print(
            f"zero-time engine, {streams} bare streams: {rate:.0f}/s; at least {min(chunks)} each"
        )

    with ServerProcess(command=modelled.command("zero")) as server:
        print(f"zero-time engine, Controllers: {run_load([server.address], streams, HZ, 20)}")
        asyncio.run(flat_out(server.address))


def failover() -> None:
    """Sixteen robots on two replicas, of which one fails after 4 s."""
    for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
        start = partial(ServerProcess, command=modelled.command("h100"))
        with start() as failing, start() as other:
            unsent = [number]

            def fail(elapsed: float, failing=failing, unsent=unsent) -> None:
                if elapsed > 4 and unsent:
                    failing.process.send_signal(unsent.pop())

            report = run_load([failing.address, other.address], 16, HZ, 10, each_tick=fail)
            failing.process.kill()
        print(f"{number.name}: {report}")


def step() -> None:
    random = np.random.default_rng(0)
    names = ("cam_high", "cam_left_wrist", "cam_right_wrist")
    images = {name: random.integers(0, 256, (480, 640, 3), np.uint8) for name in names}
    with (
        ServerProcess(command=modelled.command("h100")) as server,
        Controller(server.address, HZ) as policy,
    ):
        times = []
        for _ in range(30 * HZ):
            started = time.perf_counter()
            policy.step(images, np.zeros(14), "fold the towel")
            times.append(1e3 * (time.perf_counter() - started))
            time.sleep(1 / HZ)
    p50, p99, most = np.percentile(times, [50, 99, 100])
    print(f"step() with three 480x640 cameras: p50 {p50:.3f} ms, p99 {p99:.3f}, max {most:.3f}")


if __name__ == "__main__":
    logging.getLogger("pi0_client").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (capacity, overhead, failover, step)}
    for name in sys.argv[1:] or parts:
        parts[name]()
