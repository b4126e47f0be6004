"""From an observation to an action chunk, in three stages: vision, prefix, denoise."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pi0_model.network.model import Pi0
from pi0_model.network.ops import PLAIN, EulerStep, Ops
from pi0_model.recipe import Recipe
from pi0_model.sampling.exact import ExactGuidance
from pi0_model.sampling.passes import Passes, Trace
from pi0_model.transforms import ModelInput
from pi0_model.transforms.normalization import Floats
from pi0_model.transforms.rtc import guidance_gain


class Flow(NamedTuple):
    """What the denoising stage takes besides the cache, in float32."""

    noise: Tensor  # [batch, horizon, action width]
    state: Tensor  # [batch, state width]
    target: Tensor  # like noise: what is left of the previous chunk
    weights: Tensor  # [batch, horizon]; zero where there is no target


class Trajectory(NamedTuple):
    """The Euler steps' points, from the noise to the actions.

    A trained policy can turn one rounding error into other actions. So when two ways to compute are
    compared, one is `forced` to begin each step at the point that the other reached.
    """

    points: Tensor  # [batch, steps + 1, horizon, action width]
    forced_points: Tensor  # likewise
    forced: Tensor  # [batch, 1, 1], bool

    def first(self, rows: int) -> "Trajectory":
        return Trajectory(*(tensor[:rows] for tensor in self))


class Sampler(Passes):
    """It tabulates what the weights and the flow times fix, so make a new one after training."""

    @torch.no_grad()
    def __init__(self, model: Pi0, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        self._rtc_mode, self._most_guidance = recipe.rtc_mode, recipe.rtc_max_guidance_weight
        times = [1 - i / recipe.num_steps for i in range(recipe.num_steps)]
        self._steps = [(time, self.condition_at(torch.tensor(time))) for time in times]
        self._clean = self.condition_at(torch.tensor(0.0))

    def new_trajectory(self, batch: int) -> Trajectory:
        shape = (len(self._steps) + 1, batch, self.horizon, self.model.sizes.action_width)
        # Stored step by step, so that each step's batch is contiguous.
        points, forced_points = torch.zeros(2, *shape, device=self.device).transpose(1, 2)
        return Trajectory(points, forced_points, points.new_zeros(batch, 1, 1, dtype=torch.bool))

    def denoise(
        self,
        flow: Flow,
        lengths: Tensor,
        cache: Tensor,
        ops: Ops = PLAIN,
        trajectory: Trajectory | None = None,
        steps: int | None = None,
    ) -> Tensor:
        """Euler steps from noise to normalised actions. `steps` stops early, for timing."""
        target, weights, mode = flow.target, flow.weights, self._rtc_mode
        points, forced_points, forced = trajectory or self.new_trajectory(len(lengths))
        with_state, without_state = self.suffix_spans(lengths)
        x = points[:, 0].copy_(flow.noise)
        if mode == "trained":
            clamped = weights[..., None] > 0
            torch.where(clamped, target, x, out=x)
        if mode == "exact":
            exact = ExactGuidance(cache, with_state, self.model.sizes.language.heads, ops)
        for i, (time, condition) in enumerate(self._steps[:steps]):
            # The state token never sees the actions, so its keys and values hold for later steps.
            first = i == 0 or mode == "exact"  # which leaves nothing in the cache
            state, span = (flow.state, with_state) if first else (None, without_state)
            if mode == "trained":
                condition = condition.with_rows(clamped, self._clean)
            velocity_at = partial(self.velocity, state, condition, span)
            gain = guidance_gain(time, self._most_guidance)
            if mode == "exact":
                velocity, correction = exact.velocity_and_correction(
                    velocity_at, x, time, target, weights
                )
                velocity = torch.add(velocity, correction, alpha=-gain)
            else:
                velocity = velocity_at(cache, x, ops)
            reached = points[:, i + 1]
            step = EulerStep(
                time, 1 / len(self._steps), target, weights,
                gain=gain if mode == "guided" else 0.0, clamps=mode == "trained",
                reached=reached, forced=forced, forced_point=forced_points[:, i + 1],
            )  # fmt: skip
            x = ops.euler_step(x, velocity, step)
        return reached

    def sample(self, item: ModelInput) -> Floats:
        """The plain path: eager, unpadded, one observation."""
        return self.trace(item).output.numpy()

    @torch.no_grad()
    def trace(self, item: ModelInput) -> Trace:
        """Of the plain path, which the engine must agree with."""
        features = self.plain_features(item)
        _, lengths, cache = self.plain_prefix(item, features)
        guide = item.guide or (np.zeros_like(item.noise), np.zeros_like(item.noise[:, 0]))
        flow = Flow(
            *(torch.tensor(a[None], device=self.device) for a in (item.noise, item.state, *guide))
        )
        trajectory = self.new_trajectory(1)
        actions = self.denoise(flow, lengths, cache, PLAIN, trajectory)[0]
        prefix = self.cached_prefix(cache, 0, int(lengths))
        return Trace(features, prefix, trajectory.points[0], actions.cpu())
