import pytest
import torch

from vllm_kvslice.backends.hpu.scores import CappedProduct, DecodeSinks


def test_the_cap_bends_the_product():
    query, key = torch.tensor([[1.0], [-40.0]]), torch.tensor([[2.0]])
    expected = 3 * torch.tanh(torch.tensor([[2.0], [-80.0]]) / 3)
    torch.testing.assert_close(CappedProduct(torch.matmul, 3.0)(query, key), expected)


@pytest.mark.parametrize("size", [1.0, 200.0])
def test_a_sink_counts_once_however_many_blocks_a_row_has(size):
    torch.manual_seed(0)
    groups = torch.tensor([0, 1, 1, -1, 1, 1])
    mapping = (groups[:, None] == torch.arange(3)).float()
    bias = torch.zeros(6, 4).masked_fill(torch.rand(6, 4) < 0.2, -torch.inf)
    scores, sinks = size * torch.randn(6, 2, 1, 4), torch.tensor([0.5, 2.0])
    product = DecodeSinks(lambda: scores, sinks, bias, mapping)
    assert product() is scores
    shares = product.apply(torch.ones(3, 2, 1))[..., 0]
    for row in range(2):
        keys = (scores[:, :, 0] + bias[:, None])[groups == row].transpose(0, 1).flatten(1)
        expected = 1 - torch.cat([sinks[:, None], keys], 1).softmax(1)[:, 0]
        torch.testing.assert_close(shares[row], expected)
    assert not shares[2].any()
