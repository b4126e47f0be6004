"""Our SigLIP and Gemma against stock transformers, on random weights and unfamiliar sizes."""

import pytest
import torch
import transformers

from pi0_model.network.gemma import Gemma, Span, rope_frequencies, rope_table
from pi0_model.network.ops import rms_norm
from pi0_model.network.siglip import Siglip
from pi0_model.network.sizes import GemmaSizes, VisionSizes


def randomized(module):
    torch.manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(0, 0.2)
    return module.eval()


def copy_into(ours, *theirs):
    for name, parameter in ours.requires_grad_(False).named_parameters():
        parameter.copy_(torch.cat([getattr(module, name) for module in theirs]))


def test_siglip():
    config = transformers.SiglipVisionConfig(
        hidden_size=36, intermediate_size=50, num_hidden_layers=3, num_attention_heads=3,
        image_size=40, patch_size=8, vision_use_head=False,
    )  # fmt: skip
    stock = randomized(transformers.SiglipVisionModel(config))
    tower = getattr(stock, "vision_model", stock)
    sizes = VisionSizes(width=36, depth=3, mlp_width=50, heads=3, patch=8, tokens=25)
    ours = randomized(Siglip(sizes, output_width=20))
    copy_into(ours.patches, tower.embeddings.patch_embedding)
    ours.positions.copy_(tower.embeddings.position_embedding.weight)
    copy_into(ours.norms[-1], tower.post_layernorm)
    for i, (block, layer) in enumerate(zip(ours.blocks, tower.encoder.layers, strict=True)):
        attention = layer.self_attn
        copy_into(ours.norms[2 * i], layer.layer_norm1)
        copy_into(ours.norms[2 * i + 1], layer.layer_norm2)
        copy_into(block.qkv, attention.q_proj, attention.k_proj, attention.v_proj)
        copy_into(block.out, attention.out_proj)
        copy_into(block.up, layer.mlp.fc1)
        copy_into(block.down, layer.mlp.fc2)

    pixels = torch.rand(2, 40, 40, 3) * 2 - 1
    expected = ours.projector(stock(pixels.permute(0, 3, 1, 2)).last_hidden_state)
    torch.testing.assert_close(ours(pixels), expected.flatten(0, 1), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("lengths", [[11], [11, 4, 7]])
def test_gemma(lengths):
    config = transformers.GemmaConfig(
        vocab_size=10, hidden_size=24, intermediate_size=40, num_hidden_layers=3,
        num_attention_heads=4, num_key_value_heads=1, head_dim=12, attn_implementation="eager",
    )  # fmt: skip
    stock = randomized(transformers.GemmaModel(config))
    ours = Gemma(GemmaSizes(width=24, depth=3, mlp_width=40, heads=4, head_dim=12))
    copy_into(ours.norms[-1], stock.norm)
    for i, (block, layer) in enumerate(zip(ours.blocks, stock.layers, strict=True)):
        attention = layer.self_attn
        copy_into(ours.norms[2 * i], layer.input_layernorm)
        copy_into(ours.norms[2 * i + 1], layer.post_attention_layernorm)
        copy_into(block.qkv, attention.q_proj, attention.k_proj, attention.v_proj)
        copy_into(block.out, attention.o_proj)
        copy_into(block.gate_up, layer.mlp.gate_proj, layer.mlp.up_proj)
        copy_into(block.down, layer.mlp.down_proj)

    batch, end = len(lengths), torch.tensor(lengths)
    x, positions = torch.randn(batch, 11, 24), torch.arange(11).expand(batch, -1) + 700
    valid = torch.arange(11) < end[:, None]
    bidirectional = torch.where(valid, 0, -1e30)[:, None, None].expand(-1, 1, 11, -1)
    expected = stock(inputs_embeds=x, attention_mask=bidirectional, position_ids=positions)

    norms, cache = ours.modulations(), torch.zeros(3, 2, batch, 11, 12)
    span = Span(rope_table(positions, rope_frequencies(12)), None, end)
    hidden = rms_norm(ours(x.flatten(0, 1), norms, cache, span), norms[-1].scale, None)
    torch.testing.assert_close(
        hidden.view_as(x)[valid], expected.last_hidden_state[valid], rtol=1e-4, atol=1e-4
    )
