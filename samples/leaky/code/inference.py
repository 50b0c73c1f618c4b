"""Finds the edges in a photograph. It has a fault, which docs/tutorial.md finds and mends."""

import torch

recent = []


def model_fn(model_dir):
    torch.manual_seed(0)  # In place of saved weights.
    return torch.nn.Conv2d(3, 32, kernel_size=3).eval()


def predict_fn(image, model):
    with torch.no_grad():
        features = model(image)
    recent.append(features)
    return {"edges": features.abs().mean().item()}
