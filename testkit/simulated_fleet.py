"""Robots and other clients around the real scheduler and admission, on a simulated clock."""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass

from pi0_server.batching.capacity import Needs
from pi0_server.batching.scheduler import Job, Scheduler
from pi0_server.batching.slices import Slice
from testkit.modelled import WaitingEngine

HZ, HORIZON, PERIOD = 50, 50, 25  # a robot asks when 25 of a chunk's 50 steps are left
RATE, DEADLINE = HZ / PERIOD, (HORIZON - PERIOD) / HZ
NETWORK = 0.01  # each way


@dataclass(eq=False)
class Robot:
    """It asks as a Controller does, and counts the ticks that its chunks come too late for."""

    engine: WaitingEngine
    early: float = 0.0  # the share of its requests that it sends as soon as a chunk has come
    joins: bool = True
    runs_out_at: float = math.inf
    starved_seconds: float = 0.0

    def deadline(self, now):
        if self.runs_out_at == math.inf:
            return now + DEADLINE
        return max(self.runs_out_at - NETWORK, now)

    def next_request(self, job, now, chance):
        asked, received = job.arrived - NETWORK, now + NETWORK
        self.starved_seconds += max(received - self.runs_out_at, 0)
        self.runs_out_at = asked + 1 / RATE + DEADLINE
        usual = received if chance.random() < self.early else asked + 1 / RATE
        return max(usual, received) + NETWORK


@dataclass(eq=False)
class Eager:
    """It asks again as soon as it is answered."""

    engine: WaitingEngine
    deadline_seconds: float = math.inf
    joins: bool = False

    def deadline(self, now):
        return now + self.deadline_seconds

    def next_request(self, job, now, chance):
        return now + 2 * NETWORK


@dataclass
class Outcome:
    starved_share: float
    chunks: Counter  # by client
    busy: Counter
    slices: int


def needs_of(client):
    return Needs(client.engine, RATE, DEADLINE, 3, 20)


def simulate(clients, seconds=60, seed=0, spread=0.5, slice_seconds=0):
    """With `slice_seconds`, a load that never ends asks for one such slice after each batch."""
    chance, ties, scheduler, now = random.Random(seed), itertools.count(), Scheduler(), 0.0
    for client in clients:
        assert not client.joins or scheduler.admission.admit(client, needs_of(client), now)
    asks = sorted((chance.uniform(0, spread), next(ties), client) for client in clients)
    chunks, busy = Counter(), Counter()
    load, slices, has_its_turn = Slice(print, slice_seconds), 0, True
    while now < seconds:
        while asks and asks[0][0] <= now:
            at, _, client = heapq.heappop(asks)
            assert scheduler.admission.claim(client, at)
            scheduler.add(Job(client, None, client.engine, 3, 20, at, client.deadline(at)))
        if slice_seconds and has_its_turn and load.fits(scheduler.slack_seconds(now)):
            now, slices, has_its_turn = now + slice_seconds, slices + 1, False
            continue
        has_its_turn = True
        batch, refused = scheduler.take(now), scheduler.turn_away(now)
        ends = now + scheduler.seconds_for(batch) if batch else now
        for jobs, counter, at in ((refused, busy, now), (batch, chunks, ends)):
            for job in jobs:
                counter[job.robot] += 1
                heapq.heappush(
                    asks, (job.robot.next_request(job, at, chance), next(ties), job.robot)
                )
        now = ends if batch else min(scheduler.next_chance(now), asks[0][0] if asks else math.inf)
    robots = [client for client in clients if isinstance(client, Robot)]
    # A robot that is still waiting at the end has starved too.
    starved = sum(r.starved_seconds + max(now - r.runs_out_at, 0) for r in robots)
    assert all(chunks[robot] for robot in robots)
    return Outcome(starved / (seconds * max(len(robots), 1)), chunks, busy, slices)
