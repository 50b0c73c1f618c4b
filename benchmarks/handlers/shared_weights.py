"""Weights that every worker reads and none writes."""

from pathlib import Path

import torch


def model_fn(model_dir):
    return torch.load(Path(model_dir, "weights.pt"))


def transform_fn(model, body, content_type, accept):
    return str(int(model.sum())), "text/plain"
