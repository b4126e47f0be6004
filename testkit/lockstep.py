"""Demo episodes on a simulated clock, so that a delay is exact and a busy machine changes nothing.

The engine, the transforms and each robot's action buffer are the real ones; only gRPC is left out.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pi0_client.control.action_buffer import ActionBuffer
from pi0_demo.cameras import photograph
from pi0_demo.world import COLOURS, HZ, PROMPTS, Outcome, World
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine.startup import start_engine

BATCH = 64


def other_colour(world, episode):
    return PROMPTS[world.wording[episode]].format(COLOURS[world.wanted[episode] - 1])


def random_colour(world, episode):
    """The episodes are in random order already."""
    return PROMPTS[world.wording[episode]].format(COLOURS[episode % len(COLOURS)])


def blank_cameras(world):
    return {camera: np.zeros_like(frames) for camera, frames in photograph(world).items()}


@dataclass
class Episodes:
    outcomes: np.ndarray
    seconds: np.ndarray  # of those that succeeded
    boundary_jerk: np.ndarray  # each episode's mean, in table widths per cubed second
    other_jerk: np.ndarray

    @property
    def success(self):
        return self.outcomes == Outcome.SUCCESS


class Lockstep:
    def __init__(self, source="demo", dtype=torch.float32, fp8=False, **overrides):
        checkpoint = open_checkpoint(source)
        checkpoint = replace(checkpoint, recipe=replace(checkpoint.recipe, **overrides))
        model, _ = checkpoint.load_model(torch.device("cpu"), dtype)
        self.transforms = checkpoint.transforms()
        self.engine = start_engine(model, checkpoint.recipe, max_batch=BATCH, fp8=fp8)

    def run(self, seeds, delay_ms=0, stop_and_wait=False, prompt=World.prompt, cameras=photograph):
        """With no added delay a chunk comes by the next tick, as from a quick server."""
        world, horizon = World.start(seeds), self.transforms.recipe.action_horizon
        buffers = [ActionBuffer(HZ, horizon, horizon // 2, stop_and_wait) for _ in seeds]
        latency, on_the_way = delay_ms / 1e3 + 0.5 / HZ, {}
        commands, spliced = [], []
        while world.running.any():
            tick, running = len(commands), np.flatnonzero(world.running)
            now, arrivals = tick / HZ, np.zeros(len(world), bool)
            for i in running:
                buffers[i].begin_tick(now)
                if i in on_the_way and (arrived := on_the_way[i][0].issued_at + latency) <= now:
                    arrivals[i] = buffers[i].splice(*on_the_way.pop(i), arrived)
            due = [i for i in running if buffers[i].is_due()]
            for start in range(0, len(due), BATCH):
                rows = due[start : start + BATCH]
                tickets = [buffers[i].issue(now) for i in rows]
                texts = [prompt(world, i) for i in rows]
                noise_seeds = [1000 * seeds[i] + tick for i in rows]
                chunks = self._infer(world.copy(rows), cameras, texts, tickets, noise_seeds)
                on_the_way.update(zip(rows, zip(tickets, chunks, strict=True), strict=True))
            actions = world.state
            for i in running:
                if (action := buffers[i].pop()) is not None:
                    actions[i] = action
            world.step(actions)
            commands.append(actions[:, :2])
            spliced.append(arrivals)
        jerks = _jerks(np.array(commands), np.array(spliced), world.ticks)
        return Episodes(world.outcome, world.ticks[world.outcome == Outcome.SUCCESS] / HZ, *jerks)

    def _infer(self, world, cameras, prompts, tickets, seeds):
        images, states = cameras(world), world.state
        items = [
            self.transforms.prepare(
                [frames[i] for frames in images.values()], states[i], prompts[i], seed=seeds[i],
                leftover=ticket.leftover if len(ticket.leftover) else None,
                delay=ticket.delay_steps,
            )
            for i, ticket in enumerate(tickets)
        ]  # fmt: skip
        return list(map(self.transforms.finish, items, self.engine.run(items).actions))


def _jerks(commands, spliced, ticks):
    """Means of the commanded path's third differences: those that span two chunks, and the rest."""
    jerk = np.linalg.norm(np.diff(commands, 3, axis=0), axis=-1) * HZ**3
    first = spliced.argmax(0)  # the start from rest is no boundary
    starts = np.arange(len(jerk))[:, None]
    counted = (starts >= first) & (starts + 3 < ticks)
    spans = spliced[1:-2] | spliced[2:-1] | spliced[3:]
    return [
        ((jerk * mask).sum(0) / np.maximum(mask.sum(0), 1))[mask.any(0)]
        for mask in (counted & spans, counted & ~spans)
    ]
