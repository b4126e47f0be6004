"""Fleets over real gRPC, against the modelled engines. Name parts to run only those."""

import asyncio
import logging
import multiprocessing
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import grpc
import numpy as np

from pi0_client.commands.load import most_robots, run_load
from pi0_proto import policy_pb2 as pb
from testkit import modelled, reference, wire
from testkit.careless import keep_asking
from testkit.server_process import ServerProcess

HZ = 50
command = partial(modelled.command, still=True)


def capacity() -> None:
    """Robots replan every 25 of 50 steps."""
    for model, start in (("h100", 23), ("serial", 8)):
        with ServerProcess(command=command(model)) as server:
            # In a shorter trial, the robots' buffers hide a slight overload.
            load = partial(run_load, [server.address], hz=HZ, seconds=30)
            most, report = most_robots(load, start, limit=start + 3)
            print(f"{model}, at its most: {report}")
            print(f"{model}, at twice that: {load(2 * most)}")


def overhead() -> None:
    """The server's own cost. Controllers share its two cores, so bare streams find its ceiling."""
    request = wire.request_for(reference.cases("lerobot_pi0")["all_cameras"])
    request.ClearField("noise")
    message, seconds = request.SerializeToString(), 10

    async def robot(address: str, connect_at: float, start: float) -> int:
        async with grpc.aio.insecure_channel(
            address, [("grpc.use_local_subchannel_pool", 1)]
        ) as channel:
            await asyncio.sleep(connect_at - time.monotonic())
            call = channel.stream_stream(
                "/pi0.v1.PolicyService/Infer", None, pb.InferResponse.FromString
            )()
            chunks = 0
            await asyncio.sleep(start - time.monotonic())
            while time.monotonic() < start + seconds:
                await call.write(message)
                chunks += (await call.read()).HasField("chunk")
            return chunks

    async def flat_out(address: str, streams: int) -> None:
        started = time.monotonic() + 3  # by when all have connected
        turns = np.linspace(started - 3, started - 1, streams)
        chunks = await asyncio.gather(*(robot(address, at, started) for at in turns))
        rate = sum(chunks) / (time.monotonic() - started)
        print(
            f"zero-time engine, {streams} bare streams: {rate:.0f}/s; at least {min(chunks)} each"
        )

    with ServerProcess(command=command("zero")) as server:
        print(f"zero-time engine, Controllers: {run_load([server.address], 200, HZ, 20)}")
        for streams in (40, 400):
            asyncio.run(flat_out(server.address, streams))
            print(f"the server's peak memory: {server.peak_memory_gib():.2f} GiB")


def failover() -> None:
    """Sixteen robots on two replicas, of which one fails after 4 s."""
    for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
        start = partial(ServerProcess, command=command("h100"))
        with start() as failing, start() as other:
            unsent = [number]

            def fail(elapsed: float, failing=failing, unsent=unsent) -> None:
                if elapsed > 4 and unsent:
                    failing.process.send_signal(unsent.pop())

            report = run_load([failing.address, other.address], 16, HZ, 10, each_tick=fail)
            failing.process.kill()
        print(f"{number.name}: {report}")


def _ask_carelessly(address: str, kind: str, clients: int, seconds: float) -> Counter:
    until = time.monotonic() + seconds

    def client(_: int) -> Counter:
        outcomes = Counter()
        for response in keep_asking(address, kind):
            outcomes["chunks" if response.HasField("chunk") else response.error.message] += 1
            if time.monotonic() > until:
                return outcomes

    with ThreadPoolExecutor(clients) as threads:
        return sum(threads.map(client, range(clients)), Counter())


def careless(seconds: float = 30) -> None:
    """Admitted robots beside other clients, which run in a process of their own."""
    for model, robots, clients, kind, options in (
        ("slow", 1, 1, "no deadline", {}),
        ("h100", 24, 16, "a deadline of 0", {}),
        ("h100", 12, 12, "4K JPEGs", {"jpeg_quality": 90}),
        ("h100", 12, 12, "far past its rate", {}),
    ):
        with (
            ServerProcess(command=command(model)) as server,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            process.submit(int).result()
            ask, others = partial(_ask_carelessly, server.address, kind, clients, seconds), []

            def start(_: float, ask=ask, others=others) -> None:
                others[:] = others or [process.submit(ask)]

            report = run_load([server.address], robots, HZ, seconds, each_tick=start, **options)
            print(f"{model}, beside {clients} with {kind}: {report}")
            print(f"    those got {dict(others[0].result())}")


OPENPI_ROBOTS = """
import sys, threading, time
import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy

url, robots, seconds, latencies = sys.argv[1], int(sys.argv[2]), 10, []
cameras = ("cam_high", "cam_left_wrist", "cam_right_wrist")
images = {name: np.zeros(list(map(int, sys.argv[3].split("x"))), np.uint8) for name in cameras}

def run(client):
    while (asked := time.monotonic()) < started + seconds:
        client.infer({"images": images, "state": np.zeros(14), "prompt": "fold the towel"})
        latencies.append(1e3 * (time.monotonic() - asked))

threads = [threading.Thread(target=run, args=[WebsocketClientPolicy(url)]) for _ in range(robots)]
started = time.monotonic()
[thread.start() for thread in threads], [thread.join() for thread in threads]
rate, (p50, p99) = len(latencies) / (time.monotonic() - started), np.percentile(latencies, [50, 99])
print(f"{rate:.1f} chunks/s; latency {p50:.2f} ms at p50, {p99:.2f} at p99")
"""


def openpi() -> None:
    """openpi's own client, which asks again as soon as it is answered."""
    large = ("3x480x640", "480x640x3", "3x1080x1920", "1080x1920x3")
    for model, robots, rule, shapes in (
        ("h100", 16, "bilinear", ["3x224x224"]),
        ("serial", 16, "bilinear", ["3x224x224"]),
        ("zero", 1, "bilinear", ["3x224x224", *large]),
        ("zero", 1, "pillow_bilinear", large),
    ):
        with ServerProcess(
            "--openpi-port", 0, command=command(model), env={"RESIZE": rule}
        ) as server:
            for shape in shapes:
                arguments = server.wait_for(r"ws://\S+")[0], str(robots), shape
                print(f"{model}, {robots} openpi clients, {shape}, {rule}: ", end="", flush=True)
                robots_script = [sys.executable, "-c", OPENPI_ROBOTS, *arguments]
                subprocess.run(robots_script, check=True)


if __name__ == "__main__":
    logging.getLogger("pi0_client").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (capacity, overhead, failover, careless, openpi)}
    for name in sys.argv[1:] or parts:
        parts[name]()
