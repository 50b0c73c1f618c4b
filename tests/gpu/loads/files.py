"""Small models with random weights, saved in each format that ways.py reads."""

import importlib.util
import shutil
import warnings
from pathlib import Path

import safetensors.torch
import torch

from tests.gpu.loads import ways

SIZES = {"vocab_size": 8, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def write_model_folder(folder):
    (folder / "code").mkdir(exist_ok=True)
    shutil.copy(ways.__file__, folder / "code" / "inference.py")
    model = ways.net()
    state, table = model.state_dict(), torch.rand(4, 6)
    torch.save(state, folder / "state.pt")
    torch.save(state, folder / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(model, folder / "whole.pt")
    torch.save([table, table[1], table.t()], folder / "views.pt")
    safetensors.torch.save_file(state, folder / "state.safetensors")
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        torch.jit.script(model).save(folder / "script.pt")
        torch.jit.freeze(torch.jit.script(model)).save(folder / "frozen.pt")
    _save_as_from_a_gpu(state, folder / "from_gpu.pt")
    if importlib.util.find_spec("transformers"):
        _write_transformers(folder)
    if importlib.util.find_spec("peft"):
        _write_lora(folder)
    if importlib.util.find_spec("diffusers"):
        _write_diffusers(folder)


def _save_as_from_a_gpu(state, path):
    tags = ["cuda:0"]
    torch.serialization.register_package(0, lambda _: next(iter(tags), None), lambda *_: None)
    torch.save(state, path)
    tags.clear()


def _write_transformers(folder: Path):
    import transformers as tr

    sizes = SIZES | {"intermediate_size": 64}
    tr.BertForSequenceClassification(tr.BertConfig(**sizes)).save_pretrained(folder / "bert")
    tr.LlamaForCausalLM(tr.LlamaConfig(**sizes)).save_pretrained(folder / "llama")
    tr.GPT2LMHeadModel(tr.GPT2Config(**SIZES)).save_pretrained(folder / "gpt2")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "fun"]
    (folder / "bert" / "vocab.txt").write_text("\n".join(words))


def _write_lora(folder):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(folder / "llama")
    get_peft_model(base, LoraConfig(init_lora_weights=False)).save_pretrained(folder / "lora")


def _write_diffusers(folder):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(sample_size=8, block_out_channels=[32], layers_per_block=1, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(folder / "ddpm")
