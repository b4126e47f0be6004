"""Robots join, leave, stall and misbehave on loopback, while replicas are killed and restarted.

    python -m benchmarks.soak [SECONDS]

Some robots are on poor links, and careless clients ask flat out beside them.
The engine is modelled: its actions are a ramp from the state that was sent, so each one shows
whose it is and which step it is for. Two replicas are killed in turn. The third never is, so that
its memory, threads and descriptors can be watched. It exits with 1 on a wrong action or growth.
"""

import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc
import msgpack
import numpy as np
from websockets import WebSocketException
from websockets.sync.client import connect

from pi0_client import Controller, InvalidObservation, PolicyClient, PolicyError
from pi0_client.commands.relay import Faults, Relay
from pi0_proto import policy_pb2 as pb
from testkit import careless, modelled, wire
from testkit.server_process import ServerProcess, process_status

HZ, ROBOTS, KILL_EVERY = 50, 8, 15
POOR_LINKS = {  # each has two more robots
    "jitter": Faults(jitter=(0.005, 0.15)),
    "stalls": Faults(late_share=0.2, late_by=(0.3, 1)),
    "10 Mbit/s": Faults(megabits=10),
}
FRAME = np.zeros((224, 224, 3), np.uint8)
IMAGES = dict.fromkeys(careless.CAMERAS, FRAME)
GROWTH_LIMITS = {"MiB": 24, "threads": 6, "descriptors": 8}

counts, identities, stop = Counter(), itertools.count(1), threading.Event()


def state_of(identity, step=0):
    return np.array([step, identity, *[0] * 12], np.float32)


def check(kind, is_right):
    counts[kind if is_right else f"WRONG {kind}"] += 1


def moving_robot(addresses, chance, link="a clean link"):
    """Each action must be this robot's, and for exactly the step that it has reached."""
    identity, step = next(identities), 0
    with Controller(addresses, HZ) as policy:
        for _ in range(chance.randint(100, 1500)):
            if (luck := chance.random()) < 0.002:
                time.sleep(chance.uniform(0.05, 1.5))
            elif luck < 0.004:
                policy.reset()
                identity = next(identities)
            with contextlib.suppress(InvalidObservation):
                state = state_of(identity, np.nan if luck > 0.99 else step)
                if (action := policy.step(IMAGES, state, "go")) is not None:
                    check(f"actions on {link}", (action[0], action[1]) == (step, identity))
                    step += 1
            if stop.wait(1 / HZ):
                break
        counts[f"starved ticks on {link}"] += policy.statistics.starved_ticks
        counts["moves"] += policy.statistics.moves
    counts["robots"] += 1


def impatient_client(addresses, chance):
    """A chunk that it gave up on must never answer a later call."""
    with PolicyClient(chance.choice(addresses)) as client:
        for _ in range(5):
            with contextlib.suppress(PolicyError):
                state = state_of(identity := next(identities))
                chunk = client.infer(IMAGES, state, "go", timeout=chance.choice([0.03, 2]))
                check("chunks", (chunk.actions[:, 1] == identity).all())


def rude_stream(addresses, chance):
    """It sends junk and a burst, and leaves with its answers unread."""
    frames = [wire.raw_frame(name, frame) for name, frame in IMAGES.items()]
    with contextlib.suppress(grpc.RpcError), wire.open_stream(chance.choice(addresses)) as stream:
        for _ in range(12):
            identity = next(identities)
            stream.send(chance.randbytes(chance.randint(1, 300)))
            stream.send(
                pb.InferRequest(request_id=identity, frames=frames, state=state_of(identity))
            )
        answered = set()
        for response in itertools.islice(stream.responses, chance.randint(0, 24)):
            if response.HasField("chunk"):
                is_its_own = wire.actions_of(response)[0, 1] == response.request_id
                check("chunks", is_its_own and response.request_id not in answered)
                answered.add(response.request_id)
    stop.wait(1)


def careless_client(addresses, chance, kind):
    with contextlib.suppress(grpc.RpcError):
        responses = careless.keep_asking(chance.choice(addresses), kind)
        for response in itertools.islice(responses, chance.randint(1, 12)):
            if response.error.code == pb.ERROR_CODE_BUSY:
                counts["busy"] += 1
            else:
                is_its_own = wire.actions_of(response)[0, 1] == response.request_id
                check(f"chunks with {kind}", is_its_own)
    stop.wait(1)


def wasteful_caller(addresses, chance):
    """It opens connections and says little, and sends a large message that is no request."""
    address = chance.choice(addresses)
    with contextlib.suppress(OSError, grpc.RpcError), contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(address.split(":"), 5)).sendall(b"P")
        stream = stack.enter_context(wire.open_stream(address))
        check("refusals", stream.ask(bytes(20 * 2**20)).HasField("error"))
    stop.wait(10)


def openpi_robot(urls, chance):
    frame = {b"__ndarray__": True, b"data": FRAME.tobytes(), b"dtype": "|u1", b"shape": FRAME.shape}
    with contextlib.suppress(OSError, WebSocketException), connect(chance.choice(urls)) as link:
        link.recv(5)
        for _ in range(chance.randint(0, 6)):
            state = state_of(identity := next(identities)).tolist()
            link.send(msgpack.packb({"cam_high": frame, "state": state, "prompt": "go"}))
            if chance.random() < 0.2:
                return link.socket.shutdown(socket.SHUT_RDWR)
            data = msgpack.unpackb(link.recv(5))["actions"][b"data"]
            check("openpi chunks", np.frombuffer(data)[1] == identity)
    stop.wait(0.2)


def keep_doing(behaviour, places, seed):
    chance = random.Random(seed)
    while not stop.is_set():
        behaviour(places, chance)


def be_careless(addresses, seconds):
    """In a process of its own, so that its large messages do not count as the robots' memory."""
    behaviours = [wasteful_caller, *(partial(careless_client, kind=k) for k in careless.KINDS)]
    threading.Timer(seconds, stop.set).start()
    with ThreadPoolExecutor(len(behaviours)) as threads:
        list(threads.map(keep_doing, behaviours, itertools.repeat(addresses), itertools.count()))
    return counts


def usage(pid):
    descriptors = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return process_status(pid, "VmRSS") / 1024, process_status(pid, "Threads"), descriptors


def start(*ports):
    flags = itertools.chain(*zip(("--port", "--openpi-port"), ports or (0, 0), strict=True))
    return ServerProcess(*flags, command=modelled.command("h100"))


def main(seconds):
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(start()) for _ in range(3)]
        addresses = [replica.address for replica in replicas]
        urls = [replica.wait_for(r"ws://\S+")[0] for replica in replicas]
        kinds = [(moving_robot, addresses)] * ROBOTS
        kinds += [(impatient_client, addresses), (rude_stream, addresses), (openpi_robot, urls)]
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        careless_counts = stack.enter_context(process).submit(be_careless, addresses, seconds)
        for link, faults in POOR_LINKS.items():
            relay = stack.enter_context(Relay(addresses, faults))
            kinds += [(partial(moving_robot, link=link), relay.addresses)] * 2
        threads = stack.enter_context(ThreadPoolExecutor(len(kinds)))
        stack.callback(stop.set)
        jobs = [threads.submit(keep_doing, *kind, seed) for seed, kind in enumerate(kinds)]
        watched = {"server": replicas[2].process.pid, "robots": os.getpid()}
        samples, until = {name: [] for name in watched}, time.monotonic() + seconds
        for victim in itertools.cycle((0, 1)):
            for _ in range(KILL_EVERY):
                time.sleep(1)
                for name, pid in watched.items():
                    samples[name].append(usage(pid))
            if time.monotonic() > until:
                break
            replicas[victim].process.kill()
            replicas[victim].process.wait()
            ports = (place[victim].rpartition(":")[2] for place in (addresses, urls))
            replicas[victim] = stack.enter_context(start(*ports))
            counts["kills"] += 1
    for job in jobs:
        job.result()
    counts.update(careless_counts.result())
    print(dict(counts))
    failed = any(kind.startswith("WRONG") for kind in counts)
    failed |= not all(counts[f"actions on {link}"] for link in ("a clean link", *POOR_LINKS))
    for name, rows in samples.items():
        _, early, *_, late = (np.median(part, axis=0) for part in np.array_split(rows, 5))
        for (unit, limit), before, after in zip(GROWTH_LIMITS.items(), early, late, strict=True):
            print(f"{name}: {before:.0f} {unit} in the second fifth, {after:.0f} in the last")
            failed |= after - before > limit
    sys.exit(bool(failed))


if __name__ == "__main__":
    logging.getLogger("pi0_client").setLevel(logging.ERROR)
    main(float(sys.argv[1]) if sys.argv[1:] else 600)
