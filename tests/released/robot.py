"""A robot's program that uses only what release 0.2.0 documented, so it runs with either client.

Each line of standard input calls a method of `Robot`, and gets one line back. Both are JSON.
"""

import asyncio
import dataclasses
import inspect
import json
import sys

import numpy as np

import pi0_client
from pi0_client import AsyncPolicyClient, Controller, Credentials, PolicyClient, PolicyError
from testkit.waiting import wait_until
from tests.client.arm import Arm

HZ = 200  # as fast as `wait_until` ticks


def observation_for(description):
    pixels = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    images = {camera.key: pixels for camera in description.cameras if camera.use != "empty"}
    return images, np.full(description.state_dim, 0.1), "fold the towel"


class Robot:
    def where(self):
        return pi0_client.__file__

    def defaults(self):
        classes = Controller, PolicyClient, AsyncPolicyClient, Credentials
        return {
            f"{each.__name__}({name})": repr(parameter.default)
            for each in classes
            for name, parameter in inspect.signature(each).parameters.items()
        }

    def infer(self, address, **credentials):
        """One seed's actions from each kind of client, or the name of the error."""
        options = {"credentials": Credentials(**credentials)}

        async def with_asyncio(observation):
            async with AsyncPolicyClient(address, **options) as client:
                return await client.infer(*observation, seed=7)

        try:
            with PolicyClient(address, **options) as client:
                observation = observation_for(client.describe())
                chunks = client.infer(*observation, seed=7), asyncio.run(with_asyncio(observation))
        except PolicyError as error:
            return type(error).__name__
        return [chunk.actions.tolist() for chunk in chunks]

    def start(self, *addresses, stop_and_wait=False, **credentials):
        self.policy = Controller(
            addresses, HZ, stop_and_wait=stop_and_wait, credentials=Credentials(**credentials)
        )
        self.arm = Arm(self.policy)

    def count(self, steps):
        """On the modelled engine, where a step that is skipped or repeated is an error."""
        self.arm.move(steps)
        return self.statistics()

    def move(self, steps):
        observation = observation_for(wait_until(lambda: self.policy.description))
        for _ in range(steps):
            wait_until(lambda: self.policy.step(*observation) is not None)
        return self.statistics()

    def reset(self):
        self.policy.reset()

    def statistics(self):
        return dataclasses.asdict(self.policy.statistics)


if __name__ == "__main__":
    robot = Robot()
    for line in sys.stdin:
        method, arguments, options = json.loads(line)
        print(json.dumps(getattr(robot, method)(*arguments, **options)), flush=True)
