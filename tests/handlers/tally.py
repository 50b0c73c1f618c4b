"""Keeps a running total in each session, under faults. TALLY picks tasks, threads or neither."""

import asyncio
import ctypes
import json
import os
import time

import torch


def model_fn(model_dir):
    return None


def begin(body, context):
    """The total is in two halves, so that work which was cut short shows."""
    order = context.order = json.loads(body)
    if order["do"] == "open":
        context.open_session().update(plus=torch.zeros(2**14, dtype=torch.long), minus=0)
    if context.session is not None:
        context.session["plus"] += order["add"]
    if order.get("crash"):
        ctypes.string_at(0)
    return order


def end(context):
    order, session = context.order, context.session
    reply = {"token": order["token"]}
    if session is not None:
        session["minus"] -= order["add"]
        reply["totals"] = [int(session["plus"][-1]), -session["minus"]]
    if order["do"] == "close":
        context.close_session()
    return reply


def plain(model, body, content_type, accept, context):
    time.sleep(begin(body, context)["work_s"])
    return end(context)


async def awaiting(model, body, content_type, accept, context):
    order = begin(body, context)
    if order.get("blocks"):
        time.sleep(order["work_s"])
    await asyncio.sleep(order["work_s"])
    return end(context)


transform_fn = awaiting if os.environ["TALLY"] == "tasks" else plain
