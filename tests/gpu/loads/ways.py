"""A handler that loads in whichever way $WAY names. files.py writes what it reads.

Each way returns a model, and perhaps other things that it has made. One that is marked with words
must fall back, for a reason that has those words. Any other must be deferred.
"""

import _thread
import contextlib
import copy
import ctypes
import inspect
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import safetensors.torch
import torch
from torch import nn

WAYS = {}
ON_IMPORT = torch.ones(2).cuda() if os.environ.get("WAY") == "on_import" else None


def way(function=None, *, falls_back=None, needs=None):
    def register(function):
        function.falls_back, function.needs = falls_back, needs
        WAYS[function.__name__] = function
        return function

    return register(function) if function else register


def model_fn(model_dir):
    made = WAYS[os.environ["WAY"]]()
    return made if isinstance(made, tuple) else (made,)


@torch.no_grad()
def transform_fn(made, body, content_type, accept):
    model = made[0]
    if isinstance(model, nn.Module):
        answer = model(torch.linspace(-1, 1, 24).view(3, 8).to(next(model.parameters())))
    else:
        answer = model()
    return json.dumps(answer, default=lambda each: each.tolist()).encode(), "application/json"


def net(**options):
    layers = (
        nn.Linear(8, 300, **options),
        nn.BatchNorm1d(300, **options),
        nn.Linear(300, 300, **options),
    )
    return nn.Sequential(*layers, nn.Linear(300, 2, **options)).eval()


def loaded():
    model = net()
    model.load_state_dict(torch.load("state.pt"))
    return model


def assigned(state):
    with torch.device("meta"):
        model = net()
    model.load_state_dict(state, assign=True)
    return model


# As people write it.


@way
def to_device():
    return loaded().to(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


@way
def cuda_then_half():
    return loaded().cuda().half()


@way
def to_device_and_type():
    return loaded().to(0, torch.bfloat16, non_blocking=True)


@way
def state_copied_into_a_model_on_the_gpu():
    model = net().cuda()
    model.load_state_dict(torch.load("state.pt"))
    return model


@way
def state_loaded_to_the_gpu_and_copied_to_the_cpu():
    model = net()
    model.load_state_dict(torch.load("state.pt", map_location="cuda"))
    return model.cuda()


@way
def state_assigned():
    return assigned(torch.load("state.pt", map_location=torch.device("cuda:0"), mmap=True))


@way
def state_in_the_old_format():
    return assigned(torch.load("old.pt", map_location={"cpu": "cuda:0"}))


@way
def state_that_was_saved_from_a_gpu():
    return assigned(torch.load("from_gpu.pt"))


@way
def whole_pickled_model():
    return torch.load("whole.pt", map_location="cuda", weights_only=False)


@way
def saved_views():
    return loaded().cuda(), torch.load("views.pt", map_location="cuda")


@way
def to_empty():
    model = net(device="meta").to_empty(device="cuda")
    model.load_state_dict(torch.load("state.pt"))
    return model


@way
def safetensors_file():
    return assigned(safetensors.torch.load_file("state.safetensors", device="cuda"))


@way
def safetensors_into_a_model():
    model = net().cuda()
    safetensors.torch.load_model(model, "state.safetensors")
    return model


@way
def safetensors_by_hand():
    with safetensors.safe_open("state.safetensors", framework="pt", device=0) as file:
        state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return assigned(state), file.get_slice("2.weight")[1:3]


@way
def torchscript_with_map_location():
    return torch.jit.load("script.pt", map_location="cuda")


@way
def torchscript_moved():
    return torch.jit.load("script.pt").to("cuda")


@way
def scripted_after_the_move():
    return torch.jit.script(loaded().cuda())


@way
def attention_scripted():
    return torch.jit.script(nn.TransformerEncoderLayer(8, 2).eval()).cuda()


@way
def factories():
    like = torch.ones(2, 3, 4, 5, device="cuda").to(memory_format=torch.channels_last)
    return loaded().cuda(), [
        torch.zeros(300, 300, device=0),
        torch.full((2,), 0.1, device="cuda", dtype=torch.half),
        torch.tensor([[1, 2]], device="cuda"),
        torch.tensor(2.0, device="cuda", requires_grad=True),
        torch.as_tensor(np.ones((2, 3)).T, device="cuda"),
        torch.arange(3, 20, 2, device="cuda"),
        torch.eye(3, device="cuda").tril(),
        torch.empty(0, device="cuda"),
        torch.zeros_like(like),
        torch.ones_like(like, device="cpu"),
        like.new_ones(2),
        like.new_tensor([1, 2]),
        torch.ones(2).type_as(like),
    ]


@way
def default_device():
    with torch.device("cuda"):
        mean = torch.tensor([0.5, 0.25]).view(1, 2)
    model = loaded().cuda()
    torch.set_default_device("cuda")
    return (lambda: model(torch.ones(1, 8)) - mean), model


@way
def global_and_closure():
    global MEAN
    MEAN, scale, model = (
        torch.tensor([2.0], device="cuda").view(1, 1),
        torch.ones(2).cuda(),
        loaded(),
    )
    return (lambda: model(torch.ones(1, 8).cuda()) * MEAN * scale), model.cuda()


@way
def on_import():
    return loaded().cuda()


@way
def tied_weights():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).cuda()
    model[1].weight = model[0].weight
    return model


@way
def under_inference_mode():
    with torch.inference_mode():
        first = torch.ones(3, device="cuda")[1:]
    between = torch.ones(3).cuda()
    with torch.inference_mode():
        return loaded().cuda(), first, between


@way
def asks_about_the_device():
    torch.cuda.set_device(0)
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    with torch.cuda.device(0):
        model = loaded().to("cuda", torch.bfloat16 if torch.cuda.is_bf16_supported() else None)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    weight = model[0].weight
    facts = [torch.cuda.get_device_name(), torch.cuda.get_device_capability(), card.total_memory]
    facts += [str(weight.device), weight.is_cuda, weight.is_cpu, weight.get_device(), weight.type()]
    return (lambda: [facts, card.warp_size, torch.cuda.get_arch_list()]), model


@way
def moved_by_a_pool():
    with ThreadPoolExecutor(2) as pool:
        state = torch.load("state.pt")
        return assigned(dict(zip(state, pool.map(torch.Tensor.cuda, state.values()), strict=True)))


@way
def seeds_the_gpu():
    torch.cuda.manual_seed(7)
    return (lambda: torch.rand(3, device="cuda")), loaded().cuda()


# Libraries.


def ask_bert(model):
    return (lambda: model(torch.tensor([[2, 5, 6, 3]], device=model.device))[0]), model


@way(needs="transformers")
def transformers_moved():
    from transformers import AutoModel

    return ask_bert(AutoModel.from_pretrained("bert").to("cuda"))


@way(needs="accelerate")
def transformers_device_map():
    from transformers import AutoModel

    return ask_bert(AutoModel.from_pretrained("bert", device_map="cuda", dtype=torch.half))


@way(needs="accelerate")
def transformers_device_map_auto():
    from transformers import AutoModelForCausalLM

    return ask_bert(AutoModelForCausalLM.from_pretrained("llama", device_map="auto"))


@way(needs="transformers")
def transformers_tied():
    from transformers import AutoModelForCausalLM

    return ask_bert(AutoModelForCausalLM.from_pretrained("gpt2").cuda())


@way(needs="transformers")
def transformers_pipeline():
    from transformers import pipeline

    classify = pipeline("text-classification", "bert", device=0)
    return (lambda: classify("good fun")), classify.model


@way(needs="sentence_transformers")
def sentence_transformer():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("./bert")
    return (lambda: [str(model.device), model.encode("good fun")]), model


@way(needs="timm")
def timm_channels_last():
    import timm

    model = timm.create_model("test_resnet").eval().to("cuda", memory_format=torch.channels_last)
    return (lambda: model(torch.ones(1, 3, 32, 32).cuda())), model


@way(needs="diffusers")
def diffusers_pipeline():
    from diffusers import DDPMPipeline

    pipeline = DDPMPipeline.from_pretrained("ddpm").to("cuda")
    return (lambda: pipeline.unet(torch.ones(1, 3, 8, 8).cuda(), 1).sample), pipeline.unet


@way(needs="ts")
def torchserve_base_handler():
    from ts.torch_handler.base_handler import BaseHandler

    from stoker_handler import Context

    context, handler = Context(".", device="cuda"), BaseHandler()
    context.manifest = {"model": {"serializedFile": "script.pt"}}
    handler.initialize(context)
    return handler.model


# Meant to fool it, and still the same.


@way
def source_changed_after_the_move():
    array, tensor = np.ones(3), torch.ones(3)
    moved = torch.as_tensor(array, device="cuda"), tensor.cuda()
    array[0] = tensor[0] = 5
    back = moved[1].cpu()
    back[1] = 7
    return loaded().cuda(), moved, tensor, back


@way
def written_through_a_view():
    table = torch.zeros(4, 6, device="cuda")
    row, column = table[1], table.t()[2]
    row[1:] = torch.arange(5)
    column.fill_(9)
    return (lambda: [column.add_(1), table]), table, row, column.expand(2, 4), table.reshape(-1)


@way
def deep_copy():
    table = torch.arange(6.0).cuda()
    sines = table.sin()
    loop = {}
    loop[0] = loop
    copies = copy.deepcopy([loop, table, table[2:], sines, sines[::2]])
    table.zero_(), sines.zero_()
    return copy.deepcopy(loaded().cuda()), copies


@way
def data_swapped():
    model = loaded()
    for parameter in model.parameters():
        parameter.data = parameter.data.to("cuda")
    model.to(model[0].weight)
    model[0].bias.data = torch.cat(model[0].bias.data.chunk(2)[::-1])
    return model


@way
def takes_cuda_for_granted():
    try:
        torch.cuda.reset_peak_memory_stats(0)
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
    except RuntimeError:
        device = "cpu"
    return loaded().to(device)


@way
def asks_by_legacy_types():
    kinds = [torch.FloatTensor, torch.cuda.FloatTensor, torch.cuda.HalfTensor, torch.LongTensor]
    tensors = [torch.ones(1), torch.ones(1).cuda(), nn.Linear(1, 1).cuda().half().weight, None]

    def ask():
        return [[isinstance(each, kind) for kind in kinds] for each in tensors]

    answers = ask(), [torch.typename(each) for each in tensors]
    return (lambda: [answers, ask()]), tensors


@way
def asks_for_every_property():
    card = torch.cuda.get_device_properties(0)
    facts = [repr(card), card.warp_size, hasattr(card, "colour"), hasattr(card, "L2_cache_size")]
    facts.append(isinstance(card, torch._C._CudaDeviceProperties))
    return (lambda: [facts, repr(card), str(card.uuid)]), loaded().cuda()


@way
def attention_on_the_cpu():
    layer = nn.TransformerEncoderLayer(8, 2, batch_first=True).eval()
    with torch.no_grad():
        return loaded().cuda(), layer(torch.rand(2, 30, 8)).cuda()


@way(needs="extension")
def extension_given_host_tensors():
    import extension

    def ask(tensor):
        return extension.is_cuda(tensor), extension.Probe().ask(tensor), extension.Probe.of(tensor)

    answers = ask(torch.ones(1))
    return (lambda: [answers, ask(torch.ones(1).cuda())]), loaded().cuda()


@way
def patches_torch():
    torch.jit.load = str
    return (lambda: torch.jit.load(1)), loaded().cuda()


@way
def there_and_back():
    return loaded().cuda().cpu()


# Computing on the GPU.


@way
def table_of_sines():
    steps = torch.arange(1, 5, dtype=torch.float32, device="cuda")
    return loaded().cuda(), (steps / (steps[-1:] + 4)).sin(), torch.arange(0, 1, 0.1, device="cuda")


@way
def forward_pass():
    model = loaded().cuda()
    model(torch.ones(2, 8).cuda())
    torch.cuda.synchronize()
    return model


@way
def forward_pass_that_is_kept():
    model = loaded().cuda()
    with torch.inference_mode():
        return model, model(torch.ones(2, 8).cuda()).softmax(-1).topk(1)


@way
def forward_pass_that_trains_batch_norm():
    model = loaded().cuda().train()
    with torch.no_grad():
        model(torch.rand(4, 8).cuda())
    return model.eval(), model[1].running_mean.clone(), model[1].num_batches_tracked.item()


@way
def forward_pass_through_attention():
    layer = nn.TransformerEncoderLayer(8, 2, batch_first=True).eval().cuda()
    layer(torch.rand(2, 30, 8).cuda())
    rows = [torch.rand(2, 30, 8).cuda()] * 3
    options = {}, {"need_weights": False}, {"average_attn_weights": False}
    with torch.no_grad():
        return layer, layer(rows[0]), [layer.self_attn(*rows, **each) for each in options]


@way
def weights_changed_after_a_forward_pass():
    model, source = net().cuda().requires_grad_(False), torch.ones(2, 8)
    inputs = torch.zeros(2, 8).cuda().add_(1).copy_(source)
    before = model(inputs)
    source += 1
    model.load_state_dict(torch.load("state.pt"))
    return model, before, model(inputs), model[0].weight.half()


@way
def arithmetic_through_a_view():
    table = torch.arange(24.0).view(4, 6).cuda()
    row, copied = table[1], table.clone()
    table.t()[2].mul_(0.3).sqrt_()
    table[table > 20] = -1
    row.unsqueeze_(0)
    return loaded().cuda(), table, row, copied, table[:, [0, 2]], table.int(), copied.tolist()


@way
def arithmetic_in_a_thread():
    model = loaded().cuda()
    thread = threading.Thread(target=lambda: model[0].weight.data.mul_(2))
    thread.start()
    thread.join()
    return model


@way
def looks_into_a_mask():
    mask = torch.tensor([[1, 1, 0]], device="cuda")
    weighted = mask * 0.5
    facts = [bool(mask.bool().all()), (mask.cumsum(-1) - 1).tolist(), 0 in mask]
    return (lambda: facts), weighted


@way
def built_on_the_gpu():
    first = net(device="cuda")
    torch.manual_seed(3)
    drawn = torch.randn(4, device="cuda")
    torch.cuda.manual_seed(4)
    return (lambda: [first(torch.rand(1, 8, device="cuda")), drawn]), first, torch.rand(2)


@way
def settings_changed_along_the_way():
    torch.set_default_dtype(torch.double)
    thirds = torch.arange(4).cuda() / 3
    torch.set_default_dtype(torch.float)
    with torch.autocast("cuda", torch.bfloat16):
        halved = torch.ones(2).cuda() / 2
    torch.backends.cuda.matmul.allow_tf32 = True

    def settings():
        return [str(torch.get_default_dtype()), torch.backends.cuda.matmul.allow_tf32]

    return (lambda: [settings(), torch.is_autocast_enabled()]), thirds, halved


def attended():
    query = torch.rand(1, 30, 2, 8).cuda().transpose(1, 2)
    return nn.functional.scaled_dot_product_attention(query, query, query)


@way
def kernel_chooses_other_strides():
    return loaded().cuda(), attended()[0, 1].sin(), attended().transpose(1, 2).flatten()


@way(needs="sam2")
def metas_sam2():
    from sam2.build_sam import build_sam2

    model = build_sam2("configs/sam2.1/sam2.1_hiera_t.yaml")
    return (lambda: model.sam_prompt_encoder.get_dense_pe().sum(0)), model


@way(needs="peft")
def peft_merge():
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained("llama", device_map="cuda", dtype=torch.half)
    return ask_bert(PeftModel.from_pretrained(base, "lora").merge_and_unload())


@way(needs="transformers")
def transformers_warmed_up():
    from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

    bert = AutoModel.from_pretrained("bert").cuda()
    bert(**AutoTokenizer.from_pretrained("bert")("good fun", return_tensors="pt").to("cuda"))
    asks = [ask_bert(AutoModelForCausalLM.from_pretrained(e).cuda())[0] for e in ("llama", "gpt2")]
    with torch.no_grad():
        return *ask_bert(bert), [ask() for ask in asks]


@way(needs="timm")
def timm_warmed_up():
    ask, model = timm_channels_last()
    ask()
    with torch.no_grad():
        return ask, model, ask()


# What cannot be known to be the same.


@way(falls_back="reads a value that the GPU computes .item.*warmup/")
def reads_what_it_computed():
    model = loaded().cuda()
    return model, model(torch.ones(1, 8).cuda()).sum().item()


@way(falls_back="reads a value")
def reads_and_swallows_everything():
    model = loaded().cuda()
    with contextlib.suppress(BaseException):
        model(torch.ones(2, 8).cuda()).cpu()
    return model


@way(falls_back="reads a value")
def reads_through_an_earlier_view():
    table = torch.ones(2, 2).cuda()
    row = table[0]
    table.div_(3)
    return loaded().cuda(), torch.empty(2).copy_(row)


@way(falls_back="reads a value")
def reads_statistics_that_batch_norm_changed():
    model = loaded().cuda().train()
    model(torch.rand(4, 8).cuda())
    return model, model[1].running_mean.tolist()


@way(falls_back="a value from it")
def shaped_by_what_it_computed():
    return loaded().cuda(), torch.ones(3).cuda().sin().nonzero()


@way(falls_back="asarray")
def moved_back_by_asarray():
    return loaded().cuda(), torch.asarray(torch.ones(2).cuda(), device="cpu")


@way(falls_back="zeros")
def catches_what_only_the_host_would_raise():
    with contextlib.suppress(RuntimeError):
        torch.zeros(2**48, device="cuda")
    return loaded().cuda()


@way(falls_back="backward")
def backward_pass():
    model = loaded().cuda()
    model(torch.ones(2, 8).cuda()).sum().backward()
    return model


@way(falls_back="under autocast")
def forward_pass_under_autocast():
    with torch.autocast("cuda"):
        return forward_pass()


@way(falls_back="compiles")
def forward_pass_that_compiles():
    model = torch.compile(loaded().cuda(), backend="eager")
    model(torch.ones(2, 8).cuda())
    return model


@way(falls_back="did not run as expected.*torch.cuda.FloatTensor")
def type_that_only_the_gpu_knows():
    with torch.autocast("cuda"):
        return loaded().cuda(), torch.ones(2).cuda().half().exp()


@way(falls_back="did not run as expected.*strides")
def asks_for_strides_that_a_kernel_chooses():
    return loaded().cuda(), attended().is_contiguous()


@way(falls_back="did not run as expected.*not implemented")
def tries_whether_a_kernel_exists():
    with contextlib.suppress(RuntimeError):
        torch.ones(2).cuda().to(torch.float8_e4m3fn).cumsum(0)
    return loaded().cuda()


@way(falls_back="more memory than the GPU has")
def tries_whether_it_fits():
    with contextlib.suppress(torch.OutOfMemoryError):
        size_bytes = torch.cuda.get_device_properties(0).total_memory // 8
        [torch.zeros(size_bytes, dtype=torch.uint8, device="cuda") for _ in range(9)]
    return loaded().cuda()


@way(falls_back="runs TorchScript")
def forward_pass_in_torchscript():
    model = torch.jit.load("script.pt", map_location="cuda")
    with contextlib.suppress(RuntimeError):
        model(torch.ones(2, 8).cuda())
    return model


@way(falls_back="has constants")
def frozen_torchscript():
    model = torch.jit.load("frozen.pt", map_location="cuda")
    return lambda: model(torch.ones(1, 8).cuda())


@way(falls_back="freezes")
def frozen_after_the_move():
    model = torch.jit.freeze(torch.jit.script(loaded().cuda()))
    return lambda: model(torch.ones(1, 8).cuda())


def run_unguarded(method, *inputs):
    """As an extension would."""
    return inspect.unwrap(torch._C.ScriptMethod.__call__)(method, *inputs)


@way(falls_back="computes on the GPU")
def forward_pass_in_native_code():
    model = torch.jit.load("script.pt", map_location="cuda")
    with contextlib.suppress(RuntimeError):
        run_unguarded(model.forward, torch.ones(2, 8).cuda())
    return model


@way(falls_back="RNN")
def lstm():
    torch.backends.cudnn.enabled = True
    return nn.LSTM(8, 2).cuda()


@way(falls_back="zeros")
def sized_by_a_gpu_tensor():
    return loaded().cuda(), torch.zeros(torch.tensor(3).cuda())


@way(falls_back="never leaves")
def enters_a_device_for_good():
    torch.overrides.BaseTorchFunctionMode().__enter__()
    return loaded().cuda()


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept = torch.ones(1)

    def forward(self, x):
        self.kept = x[1:]


@way(falls_back="native code then holds")
def held_only_by_native_code():
    keeper = torch.jit.script(Keeper())
    tensor = torch.ones(3).cuda()
    with torch._C._DisableTorchDispatch():
        run_unguarded(keeper.forward, tensor)
    return loaded().cuda(), keeper


@way(falls_back="autograd graph")
def moved_with_its_graph():
    return loaded().cuda(), torch.ones(2, requires_grad=True).cuda()


@way(falls_back="address")
def keeps_an_address():
    model = loaded().cuda()
    return model, model[0].weight.data_ptr()


@way(falls_back="numpy")
def tells_the_device_by_an_error():
    try:
        torch.ones(1).cuda().numpy()
    except TypeError:
        return loaded().cuda()
    return loaded()


@way(falls_back="how much GPU memory")
def sized_by_free_memory():
    return loaded().cuda(), torch.cuda.mem_get_info()


@way(falls_back="needs CUDA itself")
def makes_a_stream():
    return loaded().cuda(), torch.cuda.current_stream()


@way(falls_back="sparse")
def sparse():
    return loaded().cuda(), torch.eye(2).to_sparse().cuda()


@way(falls_back="initialises CUDA from native code")
def native_library():
    ctypes.CDLL("libcuda.so.1").cuInit(0), time.sleep(0.5)  # As long as a context takes.
    return loaded().cuda()


@way(falls_back="extension", needs="extension")
def extension_asks_for_the_device():
    from extension import is_cuda

    return loaded().cuda(), is_cuda(torch.ones(1).cuda())


@way(falls_back="extension", needs="extension")
def extension_method_asks_for_the_device():
    import extension

    return loaded().cuda(), extension.Probe().ask(torch.ones(1).cuda())


@way(falls_back="address")
def exported_by_dlpack():
    return loaded().cuda(), torch.utils.dlpack.to_dlpack(torch.ones(1).cuda())


@way(falls_back="which kernel")
def asks_for_flash_attention():
    query = torch.ones(1, 1, 8, 8).cuda().half()
    question = torch.backends.cuda.SDPAParams(query, query, query, None, 0.0, False, False)
    return loaded().cuda(), torch.backends.cuda.can_use_flash_attention(question)


@way(falls_back="generator")
def counts_the_generators():
    return loaded().cuda(), len(torch.cuda.default_generators)


@way(falls_back="is_shared")
def asks_whether_memory_is_shared():
    return loaded().cuda(), torch.ones(1).cuda().is_shared()


@way(falls_back="use threading")
def asks_from_a_raw_thread():
    model, answers = loaded().cuda(), []
    _thread.start_new_thread(lambda: answers.append(model[0].weight.is_cuda), ())
    return model


# For tests/gpu/test_deferred.py to fill in.


@way
def program():
    """$PROGRAM is a list of expressions, each over the tensors that the earlier ones gave."""
    made = [torch.arange(24.0).view(2, 3, 4) / 7, torch.arange(6).view(2, 3).cuda()]
    for expression, *picks in json.loads(os.environ["PROGRAM"]):
        a, b = (made[-1 - pick % len(made)] for pick in picks)
        with contextlib.suppress(RuntimeError, IndexError):  # It does not fit these tensors.
            made.append(eval(expression, {"torch": torch, "a": a, "b": b}))
    return (lambda: [each.float().sum() for each in made]), made
