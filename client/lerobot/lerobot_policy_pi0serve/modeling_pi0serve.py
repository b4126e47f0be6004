"""The policy that LeRobot calls. It waits for each chunk, which suits simulators."""

from collections import deque
from typing import Any

import numpy as np
import torch
from lerobot.policies import PreTrainedPolicy
from lerobot.utils.constants import OBS_STATE

from lerobot_policy_pi0serve import engine
from lerobot_policy_pi0serve.configuration_pi0serve import Pi0ServeConfig
from lerobot_policy_pi0serve.matching import match_cameras
from pi0_client import Observation, ServerUnavailable
from pi0_client.control.loop import chunk_seed

engine.install()


class Pi0ServePolicy(PreTrainedPolicy):
    config_class, name = Pi0ServeConfig, "pi0serve"

    def __init__(self, config: Pi0ServeConfig, **_: Any) -> None:
        super().__init__(config)
        self._client = config.make_client()
        # LeRobot's commands give their --seed to torch.
        self._seed = torch.initial_seed() if config.seed is None else config.seed
        self._episode = self._chunks = 0
        self._action_queue: deque[torch.Tensor] = deque()  # LeRobot clears it by this name

    @classmethod
    def from_pretrained(cls, *_: Any, config: Pi0ServeConfig, **__: Any) -> "Pi0ServePolicy":
        return cls(config)

    def reset(self) -> None:
        self._episode, self._chunks = self._episode + 1, 0
        self._action_queue.clear()

    def select_action(self, batch: dict[str, Any], **_: Any) -> torch.Tensor:
        """[environments, action_dim]"""
        if not self._action_queue:
            steps = self.config.replan_after or self.config.description.n_action_steps
            self._action_queue.extend(self.predict_action_chunk(batch)[:, :steps].unbind(1))
        return self._action_queue.popleft()

    def predict_action_chunk(self, batch: dict[str, Any], **_: Any) -> torch.Tensor:
        """[environments, horizon, action_dim]"""
        description, states, tasks = self.config.description, batch[OBS_STATE], batch["task"]
        cameras = match_cameras(batch, description, self.config.absent_cameras, rename_map={})
        chunks = self._client.infer_many(
            Observation(
                {name: batch[key][index] for key, name in cameras.items()},
                state,
                tasks if isinstance(tasks, str) else tasks[index],
                seed=chunk_seed(self._seed, self._episode, self._chunks, index),
            )
            for index, state in enumerate(states)
        )
        if any(chunk.fingerprint != description.fingerprint for chunk in chunks):
            raise ServerUnavailable("the server changed its checkpoint during this run")
        self._chunks += 1
        return torch.from_numpy(np.stack([chunk.actions for chunk in chunks]))

    def forward(self, *_: Any) -> None:
        self.config.get_optimizer_preset()  # which refuses

    get_optim_params = forward
