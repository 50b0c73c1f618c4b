"""Small gRPC requests to one handler, beside TorchServe. Run it with `make bench-grpc`."""

import argparse
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing

from benchmarks.common import heading, machine, paired_ratio, row, spread
from benchmarks.peers.servers import COMMANDS, Peer, Work, free_ports, torchserve
from benchmarks.speed import in_turn
from tests.grpc_clients import SERVICE, Client, prediction_request
from tests.harness import STOKER

BODY = b'{"value": 1}'
REQUEST = prediction_request("model", {"body": BODY})
_PREFIX_BYTES = 5  # Before each message on the wire.


def their_command(peer):
    command, config = torchserve(peer), (peer.folder / "config").read_text()
    peer.grpc_port = int(re.search(r"grpc_inference_port=(\d+)", config)[1])
    return command


def our_command(peer):
    torchserve(peer)  # For its model folder.
    (peer.grpc_port,) = free_ports(1)
    flags = [f"--port={peer.port}", f"--grpc-port={peer.grpc_port}", "--deadline-s=3600"]
    return ["env", "TS_DECODE_INPUT_REQUEST=false", *STOKER, "serve", "store/model", *flags]


def with_h2load(connections):
    def run(peer, seconds):
        message, file = REQUEST.SerializeToString(), peer.folder / "request"
        file.write_bytes(len(message).to_bytes(_PREFIX_BYTES, "big") + message)
        command = ["h2load", f"-c{connections}", f"-D{seconds}", "-d", file]
        command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
        url = f"http://127.0.0.1:{peer.grpc_port}{SERVICE}/Predictions"
        output = subprocess.check_output([*command, url], text=True)
        count = int(re.search(r"(\d+) succeeded", output)[1])
        # A failed call has the status 200 too, but no message.
        data_bytes = int(re.search(r"\((\d+)\) data", output)[1])
        assert data_bytes >= count * (_PREFIX_BYTES + 2 + len(BODY)) > 0, output
        return count

    return run


def with_python(peer, seconds):
    with Client(f"127.0.0.1:{peer.grpc_port}") as client:
        count, end_at = 0, time.monotonic() + seconds
        while time.monotonic() < end_at:
            assert client.unary(REQUEST, wait_for_ready=True).prediction == BODY
            count += 1
    return count


LOADS = {
    "h2load, 16 connections": with_h2load(16),
    "h2load, 1 connection": with_h2load(1),
    "Python's client, 1 connection": with_python,
}


def measure(peer, load):
    """Calls in a second, and the CPU time of all the server's processes for each."""
    with peer.running():
        before, count, after = peer.totals()[0], load(peer, 1), peer.totals()[0]
    cpu_s = sum(after[name] - before[name] for name in ("front_cpu_s", "worker_cpu_s"))
    return count, cpu_s / count * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-venv", required=True)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--warm-up-s", type=int, default=40, help="For the JVM's compiler.")
    options = parser.parse_args()
    if not (shutil.which("h2load") and shutil.which("java")):
        sys.exit("On Debian, first: apt-get install nghttp2-client default-jre-headless")

    COMMANDS.update({"Stoker": our_command, "TorchServe": their_command})
    work, peers, results = Work("", "noop", BODY, 1), [], defaultdict(list)
    with ExitStack() as stack:
        for name, warm_up_s in (("Stoker", 1), ("TorchServe", options.warm_up_s)):
            peer = stack.enter_context(closing(Peer(name, work, options.peers_venv, "cpu", 0)))
            peers.append(peer)
            with peer.running():
                with_python(peer, 1)
                with_h2load(16)(peer, warm_up_s)
        for round_number in range(options.rounds):
            for title, load in LOADS.items():
                for peer in in_turn(peers, round_number):
                    results[title, peer.name].append(measure(peer, load))

    print(f"{machine()}. Medians (least-most), ratios (95% interval).\n")
    names = [peer.name for peer in peers]
    heading("Load", *names, "Stoker's speed over it", *(f"{name}'s CPU" for name in names))
    for title in LOADS:
        rates, costs = zip(
            *(zip(*results[title, name], strict=True) for name in names), strict=True
        )
        ratio = "{:.2f} ({:.2f}-{:.2f})".format(*paired_ratio(*rates))
        cells = [spread(each, "/s") for each in rates]
        row(title, *cells, ratio, *(spread(each, "µs") for each in costs))


if __name__ == "__main__":
    main()
