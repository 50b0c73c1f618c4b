"""Runs each case on both servers. Answers must agree, or differ as the manual lists."""

import csv
import io
import json
import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from compat import grpc_calls, management
from compat.cases import CASES
from tests.harness import ROOT, Call, Server


def decode(body):
    if body.startswith(b"\x93NUMPY"):
        return np.load(io.BytesIO(body)).tolist()
    if body.startswith(b"PK"):
        return torch.load(io.BytesIO(body)).tolist()
    try:
        return json.loads(body)
    except ValueError:
        pass
    try:
        return [list(map(float, row)) for row in csv.reader(body.decode().splitlines())]
    except (ValueError, csv.Error):
        return body


def is_same(left, right):
    if isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=1e-4, abs_tol=1e-6)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(is_same, left, right))
    if isinstance(left, dict) and isinstance(right, dict):
        return list(left) == list(right) and is_same([*left.values()], [*right.values()])
    return left == right


def agrees(probe, theirs, ours):
    if theirs.status != ours.status:
        return False
    if ours.body.startswith(b'{"error":{'):  # Its shape is a row of the table; its text is not.
        return ours.error["message"].rpartition("Error: ")[2].encode() in theirs.body
    same_headers = all(theirs.headers[name] == ours.headers[name] for name in probe.compares)
    return same_headers and is_same(decode(theirs.body), decode(ours.body))


def judge(probe, theirs, ours, table):
    """`same`, `listed`, or what is wrong."""
    if ours.status != probe.status:
        return f"WRONG: Stoker should answer {probe.status}"
    if agrees(probe, theirs, ours):
        return "WRONG: listed, but the same" if probe.differs else "same"
    return "listed" if probe.differs and f"| {probe.differs} |" in table else "WRONG: not listed"


def ask(port, case):
    path = "/invocations" if case.with_toolkit else "/predictions/demo"

    def send(probe):
        return Call(port, "POST", probe.path or path, probe.body, probe.headers)

    replies = []
    for probe in case.probes:
        if probe.after_leaving:
            abandoned = send(probe.after_leaving)
            time.sleep(0.3)  # Part of the way into its work.
            abandoned.leave()
        replies.append(send(probe).reply())
    return replies


def run(case, table):
    with tempfile.TemporaryDirectory() as scratch:
        source = case.pack(Path(scratch))
        with case.peer(source, Path(scratch), case.with_toolkit, case.environ) as port:
            expected = ask(port, case)
        with Server(source, environ=case.environ) as server:
            answers = ask(server.wait_ready().port, case)
    for probe, theirs, ours in zip(case.probes, expected, answers, strict=True):
        verdict = judge(probe, theirs, ours, table)
        print(f"{case.name:24}{theirs.status} {ours.status} {verdict:7}{probe.differs}", flush=True)
        if verdict.startswith("WRONG"):
            print(
                f"  sent {probe.body[:80]}\n  theirs {theirs.body[:400]}\n  ours {ours.body[:400]}"
            )
        yield verdict


def differences(heading):
    page = (ROOT / "docs/reference/compatibility.md").read_text()
    return page.split(f"\n{heading}\n")[1].partition("\n#")[0]


def main():
    names = sys.argv[1:]
    if unknown := set(names) - {"grpc", "management", *(case.name for case in CASES)}:
        sys.exit(f"No such case: {', '.join(sorted(unknown))}")
    cases = [case for case in CASES if case.name in names or not names]
    table = differences("## Differences for handlers")
    verdicts = [verdict for case in cases for verdict in run(case, table)]
    are_right = [report(f"{len(cases)} models", verdicts)] if cases else []
    if "management" in names or not names:
        verdicts = list(management.run(differences("## Differences in stoker torchserve")))
        are_right.append(report("management", verdicts))
    if "grpc" in names or not names:
        verdicts = list(grpc_calls.run(differences("### Over gRPC")))
        are_right.append(report("gRPC", verdicts))
    sys.exit(not all(are_right))


def report(subject, verdicts):
    same, listed = verdicts.count("same"), verdicts.count("listed")
    wrong = len(verdicts) - same - listed
    counts = f"{same} same, {listed} listed, {wrong} wrong"
    print(f"{subject}, {len(verdicts)} requests: {counts}")
    return not wrong


main()
