"""A model with no script gets the arguments that it declares."""

import io
import warnings

import numpy as np
import pytest
import torch
from torch import Tensor

from tests.local_handler import CSV, NPY, npy, torchscript
from tests.unit.handler.test_protocols import infer, outputs, tensor


class Images(torch.nn.Module):
    def forward(self, images: list[Tensor], targets: list[Tensor] | None = None):
        return torch.stack([image.sum() for image in images])


class Features(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Embedding.from_pretrained(torch.arange(4.0)[:, None])

    def forward(self, features: dict[str, Tensor]):
        return self.bias(features["item"]).sum() + features["price"]


class Words(torch.nn.Module):
    def forward(self, words: list[str], times: int = 1, end: str = "", loud: bool = False):
        return ["".join([word.upper() if loud else word] * times) + end for word in words]


class Priced(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Embedding.from_pretrained(torch.arange(4.0)[:, None] / 4)
        self.slope = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(self.slope.weight, 2)

    def forward(self, item, price):
        return self.slope(price) + self.bias(item[:, 0] - 1)


class Masked(torch.nn.Module):
    def forward(self, x, keep):
        return x.masked_fill(~keep, 0)


class Hashed(torch.nn.Module):
    def forward(self, user):
        return user.long() % 10


class Three(torch.nn.Module):
    def forward(self, a, b: Tensor | None = None, c: Tensor | None = None):
        return a + (b * 10 if b is not None else a * 0) + (c * 100 if c is not None else a * 0)


class Nested(torch.nn.Module):
    def forward(self, pair, named, times):
        return (pair[0] - pair[1] + named["x"]) * times


def scripted(module):
    return {"model.pt": torchscript(module)}


def traced(module, *example):
    with warnings.catch_warnings(action="ignore"):
        return scripted(torch.jit.trace(module, example))


def exported(module, *example):
    torch.export.save(torch.export.export(module, example), saved := io.BytesIO())
    return {"model.pt2": saved.getvalue()}


@pytest.mark.parametrize(
    ("module", "body", "expected"),
    [
        (Images, [[[1, 2]], [[3], [4], [5]]], [3, 12]),
        (Images, {"images": [[1, 2]], "targets": None}, [3]),
        (Features, {"item": [2], "price": [10]}, [12]),
        (Features, {"inputs": {"item": [2], "price": [0.5]}}, [2.5]),
        (Features, {"features": {"item": [2.0], "price": [1]}}, [3]),
        (Words, ["a", "b"], ["a", "b"]),
        (Words, {"words": ["a"], "times": 2, "loud": True}, ["AA"]),
        (Words, {"inputs": ["a"], "parameters": {"end": "!"}}, ["a!"]),
        (Masked, {"x": [1.5, 2.5], "keep": [True, False]}, [1.5, 0]),
        (Hashed, [123456789], [9]),
    ],
)
def test_json_takes_the_declared_form(load, module, body, expected):
    assert load(scripted(module())).post(body).json == expected


@pytest.mark.parametrize(
    ("module", "body", "message"),
    [
        (Images, 5, "images: It must be a list."),
        (Features, [1], "features: It must be an object."),
        (Words, [1], "words: Expected `str`, got `int`."),
        (Words, {"words": ["a"], "times": 1.5}, "times: Expected `int`, got `float`."),
        (Words, {"times": 2}, "needs words. It takes words, times, end, loud."),
        (Priced, {"item": [[1.5]], "price": [[1]]}, "item: A number does not fit int64."),
    ],
)
def test_what_does_not_take_that_form_is_refused_by_name(load, module, body, message):
    answer = load(scripted(module())).post(body)
    assert (answer.status, answer.message[-len(message) :]) == (400, message)


def test_a_tensors_first_axis_is_the_list(load):
    model = load(scripted(Images()))
    assert model.post(npy(np.float32([[1, 2], [3, 4]])), NPY).json == [3, 7]
    assert model.post("1,2\n3,4", CSV).json == [3, 7]


@pytest.mark.parametrize("save", [lambda module, *_: scripted(module), traced, exported])
def test_a_whole_price_is_not_taken_for_an_id(load, save):
    model = load(save(Priced(), torch.tensor([[1]]), torch.ones(1, 1)))
    for price in (10, 10.5, 10.0):
        assert model.post({"item": [[2]], "price": [[price]]}).json == [[2 * price + 0.25]]


def test_a_float64_model_gets_every_digit(load):
    layer = torch.nn.Linear(1, 1, bias=False).double()
    torch.nn.init.ones_(layer.weight)
    for files in (scripted(layer), exported(layer, torch.ones(1, 1).double())):
        model = load(files)
        assert model.post([[0.1]]).json == model.post("0.1", CSV).json == [[0.1]]


def test_an_exported_program_takes_its_arguments_or_the_tensors_of_its_metadata(load):
    pair, named = [torch.ones(1), torch.ones(1)], {"x": torch.ones(1)}
    model = load(exported(Nested(), pair, named, 2))
    assert model.post({"pair": [[5], [3]], "named": {"x": [1]}}).json == [6]
    assert "2 items, not 1" in model.post({"pair": [[5]], "named": {"x": [1]}}).message
    names = [each["name"] for each in model.handler.signature()["inputs"]]
    sent = [tensor(name, [n], shape=[1]) for name, n in zip(names, (5, 3, 1), strict=True)]
    assert outputs(model.batch(infer(*reversed(sent)))[0]) == {"output": [6]}


@pytest.mark.parametrize(
    ("module", "inputs", "expected"),
    [
        (Features, [tensor("price", [3]), tensor("item", [2], "INT64")], [5]),
        (Words, [tensor("INPUT__0", ["é", "b"], "BYTES")], ["é", "b"]),
        (Words, [tensor("times", [2], "INT32"), tensor("words", ["a"], "BYTES")], ["aa"]),
        (Three, [tensor("INPUT__2", [2]), tensor("INPUT__0", [1])], [201]),
        (Three, [tensor("INPUT1", [2]), tensor("INPUT0", [1])], [21]),
        (Three, [tensor("input_1", [1])], [1]),
        (Three, [tensor("b", [1])], None),
        (Three, [tensor("INPUT__1", [1])], None),
        (Three, [tensor("INPUT__5", [1])], None),
        (Three, [tensor("one", [1]), tensor("two", [1])], None),
    ],
)
def test_tritons_inputs_go_where_their_names_say(load, module, inputs, expected):
    (answer,) = load(scripted(module())).batch(infer(*inputs))
    assert outputs(answer) == {"output": expected} if expected else answer.status == 400


class Inputs(torch.nn.Module):
    def forward(self, inputs):
        return inputs


def test_an_empty_object_is_told_which_argument_it_lacks(load):
    reply = load(scripted(Inputs())).post({})
    assert reply.status == 400
    assert "needs inputs" in reply.message


class Ids(torch.nn.Module):
    def forward(self, ids: list[int]):
        return ids


@pytest.mark.parametrize("content_type", [CSV, "application/jsonlines"])
def test_rows_for_a_list_of_integers_are_not_rounded(load, content_type):
    reply = load(scripted(Ids())).post(b"16777217\n", content_type)
    assert reply.body.strip(b"[]\n") == b"16777217"


class PricedList(Priced):
    def forward(self, inputs: list[Tensor]):
        return self.bias(inputs[0]) + self.slope(inputs[1])


def test_a_list_may_hold_both_ids_and_decimals(load):
    assert load(scripted(PricedList())).post([[1], [[2.5]]]).json == [[5.25]]


class Widened(torch.nn.Module):
    def forward(self, x):
        return x.to(torch.ones(3, dtype=torch.float64)) * 2


def test_a_frozen_module_may_cast_to_the_type_of_a_constant(load):
    with warnings.catch_warnings(action="ignore"):
        files = scripted(torch.jit.freeze(torch.jit.script(Widened().eval())))
    assert load(files).post([1.5]).json == [3]
