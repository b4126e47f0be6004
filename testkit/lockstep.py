"""Demo episodes on a simulated clock, so that a delay is exact and a busy machine changes nothing.

The policy and each robot's control loop are the real ones; only gRPC and the threads are left out.
"""

import random
from collections import deque
from dataclasses import dataclass, replace

import numpy as np
import torch

from pi0_client import InvalidObservation
from pi0_client.commands.relay import Faults
from pi0_client.control.action_buffer import Delay
from pi0_client.control.loop import ControlLoop, Observation, Reply
from pi0_client.control.options import Options
from pi0_client.link.sender import encode
from pi0_client.wire.replies import read_chunk, read_description
from pi0_demo.cameras import photograph
from pi0_demo.world import COLOURS, HZ, PROMPTS, Outcome, World, length
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine.startup import start_engine
from pi0_proto import policy_pb2 as pb
from pi0_server.policies.policy import Policy

BATCH = 64
CLEAN = Faults()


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
    boundary_step: float  # the longest at any change of chunk, in table widths
    other_step: float
    starved_share: float
    dropped_share: float  # of the chunks
    refusals: list[str]

    @property
    def success(self):
        return self.outcomes == Outcome.SUCCESS


class _Robot:
    """A control loop, and its link: replies keep their order, as they do over TCP."""

    def __init__(self, options, seed):
        self.loop, self.seed, self._chance = ControlLoop(options), seed, random.Random(seed)
        self._on_the_way = deque()

    def expect(self, request, chunk, seconds, faults):
        added = faults.one_way(self._chance, True) + faults.one_way(self._chance, False)
        self._on_the_way.append(Reply(request, chunk, Delay(seconds + added, ping=seconds)))

    def take_replies(self, now, state):
        took_a_chunk, replies = False, self._on_the_way
        while replies and replies[0].request.ticket.issued_at + replies[0].delay.total <= now:
            took_a_chunk |= self.loop.take(replies.popleft(), now, state) is not None
        return took_a_chunk


class _Frames(dict):
    """One robot's frames, taken only if its loop looks at them."""

    def __init__(self, take):
        super().__init__(top=None, wrist=None)
        self._take = take

    def items(self):
        return [(camera, frames[0]) for camera, frames in self._take().items()]


class Lockstep:
    def __init__(self, source="demo", dtype=torch.float32, engine_options=None, **overrides):
        checkpoint = open_checkpoint(source)
        checkpoint = replace(checkpoint, recipe=replace(checkpoint.recipe, **overrides))
        model, fingerprint = checkpoint.load_model(torch.device("cpu"), dtype)
        engine = start_engine(model, checkpoint.recipe, max_batch=BATCH, **engine_options or {})
        self._policy = Policy(checkpoint.transforms(), engine, fingerprint)
        self._description = read_description(self._policy.description)

    def run(
        self, seeds, delay_ms=0, faults=CLEAN, prompt=World.prompt, cameras=photograph, **options
    ):
        """With no added delay a chunk comes by the next tick, as from a quick server."""
        world, options = World.start(seeds), Options(hz=HZ, replan_after=25, **options)
        robots = [_Robot(options, seed) for seed in seeds]
        commands, took_chunk, refusals = [], [], []
        while world.running.any():
            tick, states, actions = len(commands), world.state, world.state
            now, requests = tick / HZ, {}
            took_chunk.append(np.zeros(len(world), bool))
            for i in np.flatnonzero(world.running):
                loop, frames = robots[i].loop, _Frames(lambda i=i: cameras(world.copy([i])))
                observation = Observation(frames, states[i], prompt(world, i))
                try:
                    loop.begin_tick(now, observation.prompt, self._description)
                    took_chunk[-1][i] = robots[i].take_replies(now, states[i])
                    if request := loop.next_request(now, observation):
                        requests[robots[i]] = request
                    if (action := loop.next_action(now, states[i])) is not None:
                        actions[i] = action
                except InvalidObservation as error:
                    loop.abort_tick(error)
                    refusals.append(str(error))
            for robot, chunk in zip(requests, self._infer(requests, options, tick), strict=True):
                robot.expect(requests[robot], chunk, delay_ms / 1e3 + 0.5 / HZ, faults)
            world.step(actions)
            commands.append(actions[:, :2])
        return _summary(world, robots, np.array(commands), np.array(took_chunk), refusals)

    def _infer(self, requests, options, tick):
        messages = [encode(r, self._description, options, None) for r in requests.values()]
        for robot, message in zip(requests, messages, strict=True):
            message.seed = 1000 * robot.seed + tick
        for start in range(0, len(messages), BATCH):
            for chunk in self._policy.infer(messages[start : start + BATCH]):
                yield read_chunk(pb.InferResponse(chunk=chunk), self._description)


def _summary(world, robots, commands, took_chunk, refusals):
    counts = [robot.loop.statistics for robot in robots]
    steps, at_boundary = length(np.diff(commands, axis=0)), took_chunk[1:]
    steps *= np.arange(1, len(commands))[:, None] < world.ticks
    dropped = sum(c.dropped_chunks for c in counts)
    return Episodes(
        world.outcome,
        world.ticks[world.outcome == Outcome.SUCCESS] / HZ,
        *_jerks(commands, took_chunk, world.ticks),
        boundary_step=steps[at_boundary].max(initial=0),
        other_step=steps[~at_boundary].max(initial=0),
        starved_share=sum(c.starved_ticks for c in counts) / sum(c.ticks for c in counts),
        dropped_share=dropped / (dropped + sum(c.chunks for c in counts)),
        refusals=refusals,
    )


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
