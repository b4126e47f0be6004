"""From an observation to an action chunk, in three stages: vision, prefix, denoise."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pi0_model.network.model import Pi0
from pi0_model.network.ops import PLAIN, Ops
from pi0_model.recipe import Recipe
from pi0_model.sampling.passes import Passes
from pi0_model.transforms import ModelInput
from pi0_model.transforms.normalization import Floats
from pi0_model.transforms.rtc import guidance_gain


class Flow(NamedTuple):
    """What the denoising stage takes besides the cache, in float32."""

    noise: Tensor  # [batch, horizon, action width]
    state: Tensor  # [batch, state width]
    target: Tensor  # like noise: what is left of the previous chunk
    weights: Tensor  # [batch, horizon]; zero where there is no target


class Sampler(Passes):
    """It tabulates what the weights and the flow times fix, so make a new one after training."""

    @torch.no_grad()
    def __init__(self, model: Pi0, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        self._rtc_mode, self._most_guidance = recipe.rtc_mode, recipe.rtc_max_guidance_weight
        times = [1 - i / recipe.num_steps for i in range(recipe.num_steps)]
        self._steps = [(time, self.condition_at(torch.tensor(time))) for time in times]
        self._clean = self.condition_at(torch.tensor(0.0))

    def denoise(
        self, flow: Flow, lengths: Tensor, cache: Tensor, ops: Ops = PLAIN, steps: int | None = None
    ) -> Tensor:
        """Euler steps from noise to normalised actions. `steps` stops early, for timing."""
        x, target, weights, mode = flow.noise, flow.target, flow.weights[..., None], self._rtc_mode
        with_state, without_state = self.suffix_spans(lengths)
        clamped = weights > 0
        for i, (time, condition) in enumerate(self._steps[:steps]):
            # The state token never sees the actions, so its keys and values hold for later steps.
            first = i == 0 or mode == "exact"  # which works on copies of the cache
            state, span = (flow.state, with_state) if first else (None, without_state)
            if mode == "trained":
                x = torch.where(clamped, target, x)
                condition = condition.with_rows(clamped, self._clean)
            velocity_at = partial(self.velocity, state, condition, span, ops=ops)
            gain = guidance_gain(time, self._most_guidance)
            if mode == "exact":
                with torch.enable_grad():
                    x = x.detach().requires_grad_()
                    # Autograd needs each layer's keys to stay as they were when it read them.
                    velocity = velocity_at([layer.clone() for layer in cache], x)
                    estimate = x - time * velocity
                    error = weights * (target - estimate.detach())
                    (correction,) = torch.autograd.grad(estimate, x, error)
                x, velocity = x.detach(), velocity.detach() - gain * correction
            else:
                velocity = velocity_at(cache, x)
            if mode == "guided":  # the same, taking the Jacobian for the identity
                error = target - torch.add(x, velocity, alpha=-time)
                velocity = torch.addcmul(velocity, weights, error, value=-gain)
            x = torch.add(x, velocity, alpha=-1 / len(self._steps))
        return torch.where(clamped, target, x) if mode == "trained" else x

    @torch.no_grad()
    def sample(self, item: ModelInput) -> Floats:
        """The plain path, which the engine must agree with: eager, unpadded, one observation."""
        _, lengths, cache = self.plain_prefix(item)
        guide = item.guide or (np.zeros_like(item.noise), np.zeros_like(item.noise[:, 0]))
        flow = Flow(
            *(torch.tensor(a[None], device=self.device) for a in (item.noise, item.state, *guide))
        )
        return self.denoise(flow, lengths, cache)[0].cpu().numpy()

    def witness(self, item: ModelInput) -> Floats:
        """What two paths must agree on."""
        return self.sample(item)
