"""Language models for OpenAI's routes: tiny ones with random weights, and a way to watch one."""

import json
import shutil

import torch

from tests.harness import HANDLERS

TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'refuse' %}{{ raise_exception('No.') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: "
)


def save_tokenizer(folder, template=None):
    """A token for each byte, so that most characters take several."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
    tokenizer.add_tokens(["<stranger>"])  # The models have no row for it.
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def tiny_model(folder, kind="llama", template=TEMPLATE, generation=None, **more):
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 2048}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": 257, "eos_token_id": 256, "bos_token_id": None, "pad_token_id": None}
    config = AutoConfig.for_model(kind, initializer_range=0.5, **sizes | tokens | more)
    torch.manual_seed(0)
    model = (AutoModel if kind == "bert" else AutoModelForCausalLM).from_config(config)
    if generation:
        model.generation_config.update(**generation)
    model.save_pretrained(folder)
    save_tokenizer(folder, template)
    return folder


class Direct:
    """Greedy text from transformers itself."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder).float()

    def __call__(self, prompt, max_tokens):
        """The text, the reason that it ended, and the counts of tokens in and out."""
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt)
        else:
            options = {"add_generation_prompt": True, "return_dict": True}
            ids = self.tokenizer.apply_chat_template(prompt, **options)["input_ids"]
        made = self.model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=max_tokens)
        new = made[0, len(ids) :].tolist()
        reason = "stop" if new[-1] == self.tokenizer.eos_token_id else "length"
        return self.tokenizer.decode(new, skip_special_tokens=True), reason, len(ids), len(new)


class Watched:
    """A copy of a Llama checkpoint whose steps can be counted, and made to fail."""

    def __init__(self, checkpoint, folder):
        self.folder, self.model = folder, folder / "model"
        self.model.mkdir()
        for path in checkpoint.iterdir():
            if path.name != "config.json":
                (self.model / path.name).symlink_to(path.resolve())
        config = json.loads((checkpoint / "config.json").read_text())
        config["auto_map"] = {"AutoModelForCausalLM": "watched_llama.WatchedLlama"}
        (self.model / "config.json").write_text(json.dumps(config))
        shutil.copy(HANDLERS / "watched_llama.py", self.model)
        self.environ = {"WATCH_FOLDER": str(folder), "HF_TRUST_REMOTE_CODE": "1"}
        self.environ["HF_MODULES_CACHE"] = str(folder / "modules")

    def steps(self):
        """When each began, and how many tokens went into it."""
        lines = (self.folder / "steps").read_text().split("\n")[:-1]
        return [(float(line.split()[0]), int(line.split()[1])) for line in lines]

    def fail_next_step(self, how):
        (self.folder / how).touch()


def user(text):
    return [{"role": "user", "content": text}]


def ask(client, prompt, max_tokens, *, stream=False, **options):
    """A greedy chat or completion through OpenAI's client, in the form that Direct gives."""
    options = {"model": "", "temperature": 0, "max_tokens": max_tokens} | options
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    if isinstance(prompt, str):
        reply = client.completions.create(prompt=prompt, **options)
    else:
        reply = client.chat.completions.create(messages=prompt, **options)
    parts = list(reply) if stream else [reply]
    choices, usage = [choice for part in parts for choice in part.choices], parts[-1].usage
    key = "delta" if stream else "message"
    texts = (c.text if isinstance(prompt, str) else getattr(c, key).content for c in choices)
    counts = (usage.prompt_tokens, usage.completion_tokens) if usage else ()
    return "".join(filter(None, texts)), choices[-1].finish_reason, *counts
