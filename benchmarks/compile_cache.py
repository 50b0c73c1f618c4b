"""A compiled model's first answer on a new instance, with and without `stoker compile`."""

import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.common import HANDLERS, heading, machine, ms_since, row
from tests.harness import STOKER, Server, make_model


def first_answer(model):
    """With a temporary folder of its own, as a new instance has."""
    with tempfile.TemporaryDirectory() as scratch:
        started_at = time.monotonic()
        with Server(model, environ={"TMPDIR": scratch}) as server:
            reply = server.wait_ready().post(b"")
            assert reply.status == 200, reply
            return ms_since(started_at), reply.body


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(Path(folder), HANDLERS / "compiled.py")
        (model / "warmup").mkdir()
        (model / "warmup" / "sample.txt").write_text("sample")
        without_ms, expected = first_answer(model)
        subprocess.run([*STOKER, "compile", model], check=True)
        with_ms, answer = first_answer(model)
    assert answer == expected
    print(f"\n{machine()}. From the command to the first answer, on the CPU.\n")
    heading("Without the stored cache", "With it", "Ratio")
    row(f"{without_ms:,.0f} ms", f"{with_ms:,.0f} ms", f"{with_ms / without_ms:.2f}")


if __name__ == "__main__":
    main()
