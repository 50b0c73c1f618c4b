"""Stream a small language model's reply, token by token. Needs `pip install transformers`.

In: OpenAI's chat request, at /v1/chat/completions or /invocations. Decoding is greedy.
Or, at /invocations: the prompt as plain text, or JSON: {"prompt": "...", "max_new_tokens": 128}.
Out: OpenAI's reply, or else text as it is written. Generation stops as soon as the caller leaves.

The weights come from the model folder if it has a config.json, and otherwise from the hub.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from stoker_handler import BadInput, Context

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, MAX_NEW_TOKENS, MAX_PROMPT_TOKENS = 128, 1024, 2048
GREEDY = {
    **dict.fromkeys(("temperature", "frequency_penalty", "presence_penalty", "min_tokens"), 0),
    "repetition_penalty": 1,
    "logit_bias": {},
}


def preload_fn(model_dir: str) -> Any:
    source = model_dir if Path(model_dir, "config.json").exists() else CHECKPOINT
    network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return AutoTokenizer.from_pretrained(source), network


def model_fn(model_dir: str, context: Context) -> Any:
    tokenizer, network = context.preloaded
    return tokenizer, network.to(context.device).eval()


@torch.inference_mode()
def chat_fn(request: dict[str, Any], model: Any) -> Iterator[str | dict[str, Any]]:
    """A plain loop, not generate() on a thread, so that closing the generator ends the work."""
    tokenizer, network = model
    for name, neutral in GREEDY.items():
        if request.get(name, neutral) != neutral:
            raise BadInput(
                f"`{name}` cannot be honoured, since this model always decodes greedily."
            )
    if not all(isinstance(message.get("content"), str) for message in request["messages"]):
        raise BadInput("`messages` may hold only text.")
    if (new_tokens := request.get("max_tokens", NEW_TOKENS)) > MAX_NEW_TOKENS:
        raise BadInput(f"`max_tokens` must be 1 to {MAX_NEW_TOKENS}.")
    ids = tokenizer.apply_chat_template(
        request["messages"], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )["input_ids"].to(network.device)
    if (prompt_tokens := ids.shape[1]) > MAX_PROMPT_TOKENS:
        raise BadInput(f"The prompt has over {MAX_PROMPT_TOKENS} tokens.")

    cache, sent, text = None, 0, ""
    tokens: list[int] = []
    for count in range(1, new_tokens + 1):
        output = network(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits[:, -1].argmax(dim=-1, keepdim=True), output.past_key_values
        yield {"usage": {"prompt_tokens": prompt_tokens, "completion_tokens": count}}
        if int(ids) == tokenizer.eos_token_id:
            break
        tokens.append(int(ids))
        text = tokenizer.decode(tokens)
        if not text.endswith("\ufffd"):  # A character may take several tokens.
            yield text[sent:]
            sent = len(text)
    else:
        yield {"finish_reason": "length"}
    yield text[sent:]


def input_fn(body: bytes | str, content_type: str | None) -> dict[str, Any]:
    text = body if isinstance(body, str) else body.decode("utf-8-sig")
    fields = json.loads(text) if "json" in (content_type or "").lower() else {"prompt": text}
    if not isinstance(fields, dict) or not isinstance(fields.get("prompt"), str):
        raise BadInput('Send plain text, or {"prompt": <text>}.')
    if not fields["prompt"].strip():
        raise BadInput("The prompt is empty.")
    new_tokens = fields.get("max_new_tokens", NEW_TOKENS)
    if not isinstance(new_tokens, int) or not 1 <= new_tokens <= MAX_NEW_TOKENS:
        raise BadInput(f'"max_new_tokens" must be 1 to {MAX_NEW_TOKENS}.')
    return {"messages": [{"role": "user", "content": fields["prompt"]}], "max_tokens": new_tokens}


def predict_fn(request: dict[str, Any], model: Any) -> Iterator[str]:
    return (piece for piece in chat_fn(request, model) if isinstance(piece, str))


def output_fn(pieces: Iterator[str], accept: str) -> tuple[Iterator[str], str]:
    return pieces, "text/plain; charset=utf-8"
