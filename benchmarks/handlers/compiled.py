"""A small network that torch.compile has to write CPU kernels for."""

import torch
from torch import nn


def model_fn(model_dir):
    torch.manual_seed(0)
    layers = nn.Linear(8, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 4), nn.Softmax(-1)
    return torch.compile(nn.Sequential(*layers).eval())


@torch.no_grad()
def transform_fn(model, body, content_type, accept):
    return model(torch.ones(2, 8)).tolist()
