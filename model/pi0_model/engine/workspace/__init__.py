"""The stages over preallocated buffers. The same code runs on every device."""

from pi0_model.engine.buckets import Bucket
from pi0_model.engine.workspace.base import Workspace
from pi0_model.engine.workspace.flow import FlowWorkspace
from pi0_model.engine.workspace.tokens import TokenWorkspace
from pi0_model.network.model import Model, Pi0Fast
from pi0_model.recipe import Recipe
from pi0_model.sampling.decoding import Decoder
from pi0_model.sampling.flow import Sampler

__all__ = ["Workspace", "sampler_for", "workspace_for"]


def sampler_for(model: Model, recipe: Recipe) -> Sampler | Decoder:
    return Decoder(model, recipe) if isinstance(model, Pi0Fast) else Sampler(model, recipe)


def workspace_for(model: Model, recipe: Recipe, largest: Bucket) -> Workspace:
    sampler = sampler_for(model, recipe)
    if isinstance(sampler, Decoder):
        return TokenWorkspace(sampler, largest)
    return FlowWorkspace(sampler, largest)
