"""Ordinary handlers that load straight to the GPU. $LOAD names the one to run."""

import hashlib
import os
import time
from pathlib import Path

import torch


def slow_model_fn(model_dir):
    ends_at = time.monotonic() + 4
    weights = torch.load(Path(model_dir, "weights.pt"), map_location="cuda")
    time.sleep(max(0, ends_at - time.monotonic()))
    return torch.nn.ParameterList([weights])


def forward_pass(model_dir):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(50))).cuda().eval()
    model(torch.randn(1, 1024, device="cuda")).softmax(-1)
    return model


def metas_sam2(model_dir):
    from sam2.build_sam import build_sam2

    return build_sam2("configs/sam2.1/sam2.1_hiera_t.yaml")


def from_the_hub(model_dir):
    import transformers

    kind = getattr(transformers, os.environ["ARCHITECTURE"])
    return kind.from_pretrained(os.environ["CHECKPOINT"]).to("cuda").eval()


def peft_merge(model_dir):
    from peft import LoraConfig, get_peft_model

    adapter = LoraConfig(target_modules=["q_lin", "v_lin"], init_lora_weights=False)
    return get_peft_model(from_the_hub(model_dir), adapter).merge_and_unload()


def model_fn(model_dir):
    torch.manual_seed(0)
    return globals()[os.environ.get("LOAD", "slow_model_fn")](model_dir)


def digest(model):
    """Of its weights, and of the tables that Meta's SAM 2 keeps beside them."""
    tables = [table for each in model.modules() for table in getattr(each, "cache", {}).values()]
    result = hashlib.sha256()
    for tensor in (*model.state_dict().values(), *tables):
        result.update(tensor.cpu().numpy().tobytes())
    return result.hexdigest()


def transform_fn(model, body, content_type, accept):
    """No forward pass, which on the simulated GPU would take far longer than a replacement."""
    if body == b"crash":
        os._exit(1)
    if body in (b"linger", b"long"):
        time.sleep(1.5 if body == b"linger" else 30)
    if body == b"digest":
        return digest(model), "text/plain"
    if body == b"large":
        torch.empty(2**30, dtype=torch.uint8, device="cuda")
    return str(int(next(model.parameters()).flatten()[:1000].sum())), "text/plain"
