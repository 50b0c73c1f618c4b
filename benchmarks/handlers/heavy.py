"""Ordinary handlers that load straight to the GPU. $CHECKPOINT names a hub model, if any."""

import os
import time
from pathlib import Path

import torch

CHECKPOINT = os.environ.get("CHECKPOINT")
if CHECKPOINT:
    import transformers


def model_fn(model_dir):
    if CHECKPOINT:
        kind = getattr(transformers, os.environ["ARCHITECTURE"])
        return kind.from_pretrained(CHECKPOINT).to("cuda").eval()
    ends_at = time.monotonic() + 4
    weights = torch.load(Path(model_dir, "weights.pt"), map_location="cuda")
    time.sleep(max(0, ends_at - time.monotonic()))
    return torch.nn.ParameterList([weights])


def transform_fn(model, body, content_type, accept):
    """No forward pass, which on the simulated GPU would take far longer than a replacement."""
    if body == b"crash":
        os._exit(1)
    if body == b"large":
        torch.empty(2**30, dtype=torch.uint8, device="cuda")
    return str(int(next(model.parameters()).flatten()[:1000].sum())), "text/plain"
