"""OpenAI's client on real models with no script. It fails on any answer but the library's."""

import argparse
import asyncio
import itertools
import os
import signal
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import openai
from huggingface_hub import snapshot_download

from benchmarks.common import heading, machine, ms_since, paired_ratio, row, spread
from benchmarks.peers.servers import HERE, free_ports
from tests.harness import PATIENCE_S, Call, Server, clean_environ, wait_for
from tests.text_models import Direct, Watched, ask, user

CHAT, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
QUESTIONS = [
    user("Write a story about a dragon."),
    user("Explain how a steam engine works."),
    user("Tell me the history of Rome."),
    user("Give me a recipe for pancakes."),
]
STORY = "The old harbour was quiet that morning, and the boats had not yet come back from sea"
TEXTS = [" ".join(STORY.split()[start : start + 5 + start % 8]) for start in range(12)]
CALLERS = 32
# The other core is for the callers and the HTTP process.
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OTEL_SDK_DISABLED": "true",
}


def download(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def client_at(port, kind=openai.OpenAI):
    url = f"http://127.0.0.1:{port}/v1"
    return kind(base_url=url, api_key="unused", timeout=PATIENCE_S, max_retries=0)


def stream(client, messages, tokens):
    return client.chat.completions.create(
        model="", messages=messages, temperature=0, max_tokens=tokens, stream=True
    )


def timed_chats(client, questions, expected, tokens):
    """The longest wait for a first token, and all the chats' tokens a second."""

    def chat(messages):
        chunks = stream(client, messages, tokens)
        first = next(chunks)
        waited_ms = ms_since(started_at)
        text = "".join(each.choices[0].delta.content or "" for each in (first, *chunks))
        assert text == expected[QUESTIONS.index(messages)][0], text
        return waited_ms

    started_at = time.monotonic()
    with ThreadPoolExecutor(len(questions)) as pool:
        waited_ms = max(pool.map(chat, questions))
    made = sum(expected[QUESTIONS.index(each)][3] for each in questions)
    return waited_ms, made / (time.monotonic() - started_at)


def steps_after_stop(client, watched, expected, tokens):
    """How many steps that began after a caller had left still worked for it."""
    with ThreadPoolExecutor(1) as pool, stream(client, QUESTIONS[0], 1000) as leaver:
        next(leaver)
        other = pool.submit(ask, client, QUESTIONS[1], tokens)
        wait_for(lambda: watched.steps()[-1][1] == 2, "two chats in one step")
        leaver.close()
        left_at = time.monotonic()
        assert other.result() == expected[1]
    return sum(width == 2 for at, width in watched.steps() if at > left_at)


def chats(rounds, tokens):
    direct = Direct(checkpoint := download(CHAT))
    expected = [direct(each, tokens) for each in QUESTIONS]
    with tempfile.TemporaryDirectory() as folder:
        watched = Watched(checkpoint, Path(folder))
        with Server(watched.model, environ=watched.environ) as server:
            client = client_at(server.wait_ready().port)
            (pid,) = (worker["pid"] for worker in server.workers())
            short = user("What is the capital of France?")
            assert ask(client, short, tokens) == direct(short, tokens)
            assert ask(client, "One, two,", 8, stream=True) == direct("One, two,", 8)
            results = [
                [timed_chats(client, each, expected, tokens) for each in (QUESTIONS[:1], QUESTIONS)]
                for _ in range(rounds)
            ]
            alone, together = np.array(results).transpose(1, 2, 0)
            row(
                "Greedy text, usage and finish_reason", "equal to transformers', alone and together"
            )
            for title, (waits_ms, speeds) in (("One chat", alone), ("Four chats", together)):
                row(title, f"first token in {spread(waits_ms)}, {spread(speeds, 'tokens/s')}")
            waits, speeds = (spread(each, "times") for each in together / alone)
            row("Four against one", f"the wait {waits}, the tokens a second {speeds}")

            steps = max(steps_after_stop(client, watched, expected, tokens) for _ in range(rounds))
            assert [worker["pid"] for worker in server.workers()] == [pid]
            row("A caller presses stop", f"at most {steps} more steps, on the same worker")

            watched.fail_next_step("raise")
            with suppress(openai.InternalServerError):
                ask(client, short, 1)
                raise AssertionError("A dead engine answered.")
            failed_at = time.monotonic()
            assert ask(client, short, 1)[3] == 1
            took_ms = ms_since(failed_at)
            assert pid not in [w["pid"] for w in server.workers() if w["state"] in ("idle", "busy")]
            row("The engine's thread dies", f"a 500, and a new worker answers in {took_ms:.0f} ms")


@contextmanager
def litserve(venv, model, wait_s):
    (port,), script = free_ports(1), HERE / "for_litserve_embeddings.py"
    command = [Path(venv, "bin", "python"), script, str(port), model, str(wait_s)]
    options = {"env": clean_environ(**ONE_THREAD), "stdout": subprocess.DEVNULL}

    def is_ready():
        assert process.poll() is None, "LitServe has exited"
        time.sleep(0.1)
        with suppress(OSError):
            return Call(port, "GET", "/health").reply().status == 200
        return False

    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            wait_for(is_ready, "LitServe")
            yield port
        finally:
            os.killpg(process.pid, signal.SIGKILL)


async def embeddings_a_second(port, expected, callers, seconds):
    async def call(first):
        index = first
        while time.monotonic() < started_at + seconds:
            reply = await client.embeddings.create(model="m", input=TEXTS[index % len(TEXTS)])
            assert np.abs(reply.data[0].embedding - expected[index % len(TEXTS)]).max() < 1e-5
            index += 1
        return index - first

    async with client_at(port, openai.AsyncOpenAI) as client:
        started_at = time.monotonic()
        counts = await asyncio.gather(*map(call, range(callers)))
        return sum(counts) / (time.monotonic() - started_at)


def embeddings(venv, rounds, seconds):
    from sentence_transformers import SentenceTransformer

    model = download(EMBEDDER)
    expected = SentenceTransformer(str(model), device="cpu").encode(TEXTS)
    with ExitStack() as stack:
        server = stack.enter_context(Server(model, environ=ONE_THREAD))
        ports = {
            f"LitServe, waiting {wait_ms} ms": stack.enter_context(
                litserve(venv, model, wait_ms / 1000)
            )
            for wait_ms in (2, 20)
        }
        ports["Stoker"] = server.wait_ready().port
        speeds = {name: [] for name in ports}
        for port in ports.values():
            asyncio.run(embeddings_a_second(port, expected, 1, 0.5))
        for _, (name, port) in itertools.product(range(rounds), ports.items()):
            speeds[name].append(asyncio.run(embeddings_a_second(port, expected, CALLERS, seconds)))
    row("Embeddings", "within 1e-5 of sentence-transformers', alone and together")
    for name, values in speeds.items():
        row(f"{name}, {CALLERS} callers", spread(values, "requests/s"))
    ours = speeds.pop("Stoker")
    ratio = paired_ratio(ours, max(speeds.values(), key=statistics.median))
    row("Stoker against the better of those", "{:.2f} times ({:.2f}-{:.2f})".format(*ratio))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-venv", default=".venv-peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=48, help="of each chat")
    parser.add_argument("--seconds", type=float, default=2, help="of a round of embeddings")
    parser.add_argument("--only", choices=["chats", "embeddings"])
    arguments = parser.parse_args()
    print(machine(), end="\n\n")
    heading("What", "Result")
    if arguments.only != "embeddings":
        chats(arguments.rounds, arguments.tokens)
    if arguments.only != "chats":
        embeddings(arguments.peers_venv, arguments.rounds, arguments.seconds)
