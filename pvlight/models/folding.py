"""Batch norm folding, which gives the same predictions with fewer passes over memory."""

from copy import deepcopy
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


@torch.no_grad()
def folded(network: nn.Module) -> nn.Module:
    """Return a copy in eval mode on the CPU, with each batch norm folded into the convolution before it.

    The pairs are found by the order in which the modules are registered. A few encoders run their modules in
    another order. A trial input detects this, and the copy is then returned without folding.
    """
    plain = deepcopy(network).cpu().eval()
    fast = deepcopy(plain)
    leaves = [(name, module) for name, module in fast.named_modules() if not list(module.children())]
    pairs = [
        (name, convolution, norm_name, norm)
        for (name, convolution), (norm_name, norm) in pairwise(leaves)
        if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d
        if convolution.out_channels == norm.num_features
    ]
    for name, convolution, norm_name, norm in pairs:
        fast.set_submodule(name, fuse_conv_bn_eval(convolution, norm))
        fast.set_submodule(norm_name, nn.Identity())
    trial = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    return fast if pairs and torch.allclose(fast(trial), plain(trial), rtol=1e-3, atol=1e-3) else plain
