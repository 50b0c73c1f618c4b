"""Which files a job has to transform. Made before the model loads, so that a slip shows at once."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from stoker.tools.transform._errors import JobFailed
from stoker.tools.transform._storage import Place, StoredFile, place_at
from stoker_aws import Job
from stoker_handler._for_server import BINARY, type_of_file

OUTPUT_SUFFIX = ".out"


@dataclass(frozen=True)
class Plan:
    source: Place
    destination: Place
    files: list[StoredFile]
    skipped: int


def make_plan(job: Job, skip_finished: bool) -> Plan:
    try:
        source, destination = place_at(job.input), place_at(job.output)
        files = [file for file in source.files() if not _is_output(file, source, destination)]
    except OSError as error:
        raise JobFailed(f"Cannot list {job.input}: {error.strerror or error}") from None
    if not files:
        raise JobFailed(f"There are no files in {job.input}.")
    name, uses = Counter(file.name for file in files).most_common(1)[0]
    if uses > 1:
        raise JobFailed(
            f"{uses} inputs would give {name}{OUTPUT_SUFFIX}, and overwrite each other's "
            "results. End INPUT with a /."
        )
    try:
        destination.prepare_for_output()
        outputs = {file.name: file for file in destination.files()} if skip_finished else {}
    except OSError as error:
        raise JobFailed(f"Cannot write to {job.output}: {error.strerror or error}") from None
    unfinished = [
        file
        for file in files
        if not (output := outputs.get(file.name + OUTPUT_SUFFIX))
        or output.modified_at < file.modified_at
    ]
    return Plan(source, destination, unfinished, len(files) - len(unfinished))


def type_of_input(name: str) -> str | None:
    """None for an unknown suffix, since a model might take any bytes and score them wrongly."""
    media_type = type_of_file(name.removesuffix(".gz"))
    return None if media_type == BINARY else media_type


def common_type(input: str, output: str) -> str | None:
    """The type of the files in INPUT, if they all have the same."""
    with suppress(OSError):  # The plan will say what is wrong.
        source, destination = place_at(input), place_at(output)
        files = (file for file in source.files() if not _is_output(file, source, destination))
        if len(types := {type_of_input(file.name) for file in files}) == 1:
            return types.pop()
    return None


def _is_output(file: StoredFile, source: Place, destination: Place) -> bool:
    """OUTPUT may lie within INPUT, and a rerun must not take the first run's results for input."""
    return (
        file.name.endswith(OUTPUT_SUFFIX)
        and file.address.startswith(f"{destination.address}/")
        and destination.address.startswith(source.address)
    )
