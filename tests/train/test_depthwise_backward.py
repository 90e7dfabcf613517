import pytest
import torch

from flawline.train.depthwise_backward import FastDepthwiseBackward


@pytest.mark.parametrize(("kernel", "stride", "side"), [(5, 2, 14), (3, 2, 7), (5, 1, 7), (7, 1, 4)])
def test_fast_depthwise_backward_matches_pytorch_gradients(kernel, stride, side):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(16, 16, kernel, stride, kernel // 2, groups=16, bias=False)
    features = torch.randn(2, 16, side, side + 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    with FastDepthwiseBackward():
        output = layer(features)
    assert "Depthwise" in output.grad_fn.name()
    actual, expected = (
        torch.autograd.grad(y.square().sum(), [features, layer.weight]) for y in (output, layer(features))
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
