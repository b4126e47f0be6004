"""The CPU's attention, at the real head sizes, which the small checkpoints do not have."""

import torch

from pi0_model.backends import onednn
from pi0_model.network import ops
from testkit.reference import relative_error


def test_wide_heads_read_nothing_past_each_robots_length():
    torch.manual_seed(0)
    queries, cache, end = torch.randn(15, 512), torch.randn(2, 3, 9, 256), torch.tensor([9, 4, 1])
    expected = ops.attend(queries, cache, None, end)
    cache[:, 1, 4:] = torch.nan
    torch.testing.assert_close(onednn.attend(queries, cache, None, end), expected)


def test_siglips_attention_keeps_its_precision_with_large_scores():
    torch.manual_seed(0)
    qkv = (3 * torch.randn(2 * 64, 3 * 4 * 72)).bfloat16()
    expected = ops.vision_attend(qkv.float(), 64, 4)
    assert relative_error(onednn.vision_attend(qkv, 64, 4).float(), expected) < 4e-3
