"""What the server and client add around an engine that waits 15 ms, beside a bare gRPC echo.

The echo is grpcio's asyncio server. It takes the same bytes, waits as long on a thread, and answers
with as many bytes as a chunk has. The two are timed in turns, in case the machine drifts.
"""

import asyncio
import platform
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import uvloop

from pi0_client import PolicyClient
from testkit import modelled, reference, wire
from testkit.server_process import ServerProcess

ENGINE_SECONDS, TURNS, REQUESTS = modelled.MODELS["15ms"][1], 6, 50
CHUNK_BYTES = 50 * 14 * 4


async def serve_echo():
    def wait():
        started = time.perf_counter()
        time.sleep(ENGINE_SECONDS)
        return time.perf_counter() - started

    async def echo(messages, context):
        async for _ in messages:
            await context.write(
                np.float64(await asyncio.to_thread(wait)).tobytes() + bytes(CHUNK_BYTES)
            )

    methods = {"Infer": grpc.stream_stream_rpc_method_handler(echo)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Echo", methods)])
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    await server.start()
    await server.wait_for_termination()


def added_ms(ask):
    """`ask` returns the seconds that the engine really waited."""
    started = time.perf_counter()
    waited = ask()
    return 1e3 * (time.perf_counter() - started - waited)


def compare(address, echo_port, case):
    message, outbox = wire.request_for(case).SerializeToString(), queue.SimpleQueue()
    with (
        PolicyClient(address) as client,
        grpc.insecure_channel(f"127.0.0.1:{echo_port}") as channel,
    ):
        echoes = channel.stream_stream("/Echo/Infer")(iter(outbox.get, None))
        ways = {
            "pi0-serve": lambda: client.infer(**case.observation).timings.model_ms / 1e3,
            "bare gRPC echo": lambda: (
                outbox.put(message) or np.frombuffer(next(echoes), count=1)[0]
            ),
        }
        added = {name: [] for name in ways}
        for _ in range(TURNS):
            for name, ask in ways.items():
                added[name] += [added_ms(ask) for _ in range(REQUESTS)]
        outbox.put(None)
    for name, times in added.items():
        p50, p99 = np.percentile(times[1:], [50, 99])
        print(f"{name:<16} adds {p50:.2f} ms at p50, {p99:.2f} at p99")


def idle_between_batches(server, case, clients=4, requests=100):
    def ask_flat_out():
        with PolicyClient(server.address) as client:
            ends = []
            for _ in range(requests):
                timings = client.infer(**case.observation).timings
                ends.append((time.perf_counter(), timings.model_ms))
        return ends

    with ThreadPoolExecutor(clients) as threads:
        jobs = [threads.submit(ask_flat_out) for _ in range(clients)]
        ends, busy_ms = np.array(sorted(end for job in jobs for end in job.result())).T
    idle_ms = (1e3 * (ends[-1] - ends[0]) - busy_ms[1:].sum()) / (len(ends) - 1)
    print(f"with {clients} clients flat out, the engine idles {idle_ms:.2f} ms between batches")


def main():
    print(f"kernel {platform.release()}")
    case = reference.cases("lerobot_pi0")["all_cameras"]
    command = [sys.executable, "-m", "benchmarks.around_engine", "echo"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as echo:
        try:
            with ServerProcess(command=modelled.command("15ms")) as server:
                compare(server.address, int(echo.stdout.readline()), case)
                idle_between_batches(server, case)
        finally:
            echo.kill()


if __name__ == "__main__":
    uvloop.run(serve_echo()) if sys.argv[1:] == ["echo"] else main()
