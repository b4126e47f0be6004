"""A control loop on a made-up clock, and a made-up policy for it."""

import dataclasses

import numpy as np

from pi0_client import Camera, Chunk, Description, Ranges, Timings
from pi0_client.control.action_buffer import Delay
from pi0_client.control.loop import ControlLoop, Observation, Reply
from pi0_client.control.options import Options

HZ, HORIZON, STEP = 50, 50, 0.01
RANGES = Ranges((0, 0), (1, 1))
DESCRIPTION = Description(
    **dict.fromkeys((field.name for field in dataclasses.fields(Description)), 0)
    | {
        "cameras": (Camera("top", ("top",), "required"),),
        "state_dim": 2, "state_names": ("x", "y"), "state_ranges": RANGES,
        "action_dim": 2, "action_names": ("x", "y"), "action_ranges": RANGES,
        "horizon": HORIZON, "n_action_steps": HORIZON, "fingerprint": "a",
    }
)  # fmt: skip


def straight_on(state):
    """x grows by STEP on each row, and y stays."""
    return (state + np.outer(np.arange(1, HORIZON + 1), (STEP, 0))).astype(np.float32)


class Robot:
    """It goes wherever it is told. A request is answered `delay` ticks later, or never."""

    def __init__(self, description=DESCRIPTION, **options):
        self.loop, self.description = ControlLoop(Options(hz=HZ, **options)), description
        self.now, self.state = 0.0, np.zeros(2, np.float32)
        self.plan, self.model_seconds, self.steers = straight_on, 0, True
        self.camera = lambda: np.zeros((2, 2, 3), np.uint8)
        self.requests, self.in_flight, self.taken, self.path = [], [], [], []

    @property
    def statistics(self):
        return self.loop.statistics

    @property
    def tickets(self):
        return [request.ticket for request in self.requests]

    def tick(self, delay=1, after=1 / HZ, prompt="go", stamps=None):
        self.now += after
        try:
            self.loop.begin_tick(self.now, prompt, self.description)
            for arrives, reply in list(self.in_flight):
                if arrives <= self.now + 1e-9:
                    self.in_flight = [other for other in self.in_flight if other[1] is not reply]
                    if self.loop.take(reply, self.now, self.state):
                        self.taken.append(reply.request.ticket)
            observation = Observation({"top": self.camera()}, self.state, prompt, stamps or {})
            if request := self.loop.next_request(self.now, observation):
                self._answer(request, delay)
            action = self.loop.next_action(self.now, self.state)
        except Exception as error:
            self.loop.abort_tick(error)
            raise
        assert (action is None) == bool(self.statistics.problem)
        if action is not None:
            self.state = action
            self.path.append(action)
        return action

    def run(self, ticks, delay=1, **options):
        return [self.tick(delay, **options) for _ in range(ticks)]

    def run_until_it_asks(self, delay):
        asked = len(self.requests)
        while len(self.requests) == asked:
            self.tick(delay)
        return self.tickets[-1]

    def longest_step(self):
        return np.abs(np.diff(self.path, axis=0)).max()

    def _answer(self, request, delay):
        self.requests.append(request)
        ticket, model_ms = request.ticket, 1e3 * self.model_seconds
        actions, held = self.plan(ticket.state), ticket.delay_steps * self.steers
        actions[:held] = ticket.leftover[:held] if held else 0
        timings = Timings(0, 0, 0, 0, model_ms, model_ms, 1)
        chunk = Chunk(actions, (), "a", timings, continued_steps=held)
        if delay is not None:
            self.in_flight.append((self.now + delay / HZ, Reply(request, chunk, Delay(delay / HZ))))
