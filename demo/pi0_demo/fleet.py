"""Several robots, each on its own thread and Controller, working through a list of episodes."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import numpy as np

from pi0_client import Chunk, Controller, PolicyError, Statistics
from pi0_demo import film
from pi0_demo.robot_loop import run_episode
from pi0_demo.simulated_robot import SimulatedRobot
from pi0_demo.world import HZ, Outcome, World


class Fleet:
    def __init__(self, robots: int, seeds: range, progress: Callable[[str], None]) -> None:
        self.films: list[list[World]] = [[] for _ in range(robots)]
        self._seeds, self._waiting, self._progress = seeds, deque(seeds), progress
        self._outcomes: list[Outcome] = []
        self._latencies: list[float] = []
        self._lock = threading.Lock()

    def run(self, address: str) -> dict[str, Any]:
        with ThreadPoolExecutor(len(self.films)) as threads:
            try:
                robots = [threads.submit(self._work, address, i) for i in range(len(self.films))]
                counts = [robot.result() for robot in as_completed(robots)]
            finally:
                self._waiting.clear()
        if not self._latencies:
            raise PolicyError("no robot got a chunk")
        outcomes = Counter(outcome.name.lower() for outcome in self._outcomes)
        return {
            "robots": len(counts),
            "admitted": sum(c.chunks > 0 for c in counts),
            "episodes": len(self._outcomes),
            "success_rate": outcomes["success"] / len(self._outcomes),
            "outcomes": outcomes,
            "chunks": len(self._latencies),
            "latency_ms": {f"p{q}": 1e3 * np.percentile(self._latencies, q) for q in (50, 99)},
            "ticks": sum(c.ticks for c in counts),
            "starved_ticks": sum(c.starved_ticks for c in counts),
        }

    def _work(self, address: str, index: int) -> Statistics:
        time.sleep(0.5 * index / len(self.films))  # a real fleet does not ask in unison
        name = f"demo-{index + 1}"
        with Controller(address, hz=HZ, name=name, on_chunk=self._note_latency) as policy:
            while self._waiting and not policy.description:  # a full server admits no more
                time.sleep(0.01)
            while (seed := self._next_seed()) is not None:
                reel = self.films[index]
                robot = SimulatedRobot(seed, reel if len(reel) < film.TICKS else None)
                run_episode(policy, robot)
                with self._lock:
                    self._outcomes.append(robot.outcome)
                    self._progress(
                        f"episode {len(self._outcomes)} of {len(self._seeds)}, robot {index + 1}, "
                        f"{robot.task!r}: {film.caption(robot.outcome)}"
                    )
                if not policy.statistics.address:
                    raise PolicyError(policy.statistics.problem)
            return policy.statistics

    def _next_seed(self) -> int | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting else None

    def _note_latency(self, _: Chunk, seconds: float) -> None:
        self._latencies.append(seconds)
