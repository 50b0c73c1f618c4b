"""A transform job's options, spelt and checked as in the SageMaker API. No I/O."""

from dataclasses import dataclass

from stoker_aws._json_path import JsonPath
from stoker_handler._for_server import JSON, MOST_PAYLOAD_MB, bare_type

CSV = "text/csv"
JSON_LINES = "application/jsonlines"

# The first of each is the API's default.
SPLIT_TYPES = ("None", "Line", "RecordIO", "TFRecord")
BATCH_STRATEGIES = ("MultiRecord", "SingleRecord")
ASSEMBLY_TYPES = ("None", "Line")
COMPRESSION_TYPES = ("None", "Gzip")
JOIN_SOURCES = ("None", "Input")

_MOST_FILTER_CHARACTERS = 63


class InvalidJob(ValueError):
    """Options that the host would refuse. The text names the flag and the remedy."""


@dataclass(frozen=True)
class Job:
    """None leaves an option to the container's /execution-parameters, or a header unsent."""

    input: str  # A file, a folder or an s3:// prefix.
    output: str
    content_type: str | None = None
    accept: str | None = None
    compression_type: str = "None"
    split_type: str = "None"
    batch_strategy: str | None = None
    assemble_with: str = "None"
    max_payload_mb: int | None = None  # 0 means no limit.
    max_concurrent: int | None = None
    input_filter: str = "$"
    join_source: str = "None"
    output_filter: str = "$"
    max_retries: int = 3
    timeout_s: int = 600

    def __post_init__(self) -> None:
        self._check_choice("compression_type", COMPRESSION_TYPES)
        self._check_choice("split_type", SPLIT_TYPES)
        self._check_choice("batch_strategy", BATCH_STRATEGIES)
        self._check_choice("assemble_with", ASSEMBLY_TYPES)
        self._check_choice("join_source", JOIN_SOURCES)
        self._check_range("max_payload_mb", 0, MOST_PAYLOAD_MB)
        self._check_range("max_concurrent", 1, 1000)
        self._check_range("max_retries", 0, 3)
        self._check_range("timeout_s", 1, 3600)
        self._check_header("content_type")
        self._check_header("accept")
        self._check_filter("input_filter")
        self._check_filter("output_filter")
        if (self.max_concurrent or 1) * (self.max_payload_mb or 0) > MOST_PAYLOAD_MB:
            raise InvalidJob(
                f"--max-concurrent times --max-payload-mb may be {MOST_PAYLOAD_MB} at most."
            )
        if self.processes_data:
            self._check_data_processing()

    @property
    def reads_input(self) -> bool:
        return self.input_filter != "$" or self.join_source == "Input"

    @property
    def processes_output(self) -> bool:
        return self.output_filter != "$" or self.join_source == "Input"

    @property
    def processes_data(self) -> bool:
        """Whether records are filtered or joined, and so have to be parsed."""
        return self.reads_input or self.processes_output

    @property
    def deadline_s(self) -> float:
        """A deadline at which the container answers, with its reasons, just before the timeout."""
        return max(self.timeout_s - 10, self.timeout_s * 0.9)

    def container_environ(self) -> dict[str, str]:
        """What the host tells a container of this job: only the options that were set."""
        strategy = self.batch_strategy and self.batch_strategy.replace("Record", "_Record").upper()
        variables = {
            "SAGEMAKER_BATCH": "true",
            "SAGEMAKER_BATCH_STRATEGY": strategy,
            "SAGEMAKER_MAX_CONCURRENT_TRANSFORMS": self.max_concurrent,
            "SAGEMAKER_MAX_PAYLOAD_IN_MB": self.max_payload_mb,
        }
        return {name: str(value) for name, value in variables.items() if value is not None}

    def _check_data_processing(self) -> None:
        input_type, reply_type = bare_type(self.content_type), bare_type(self.accept)
        needed = []
        if self.reads_input:
            needed.append(("--content-type", input_type))
        if self.processes_output:
            needed.append(("--accept", reply_type))
        for flag, media_type in needed:
            if media_type not in (CSV, JSON, JSON_LINES):
                raise InvalidJob(f"Filters and joins need {flag} {CSV}, {JSON} or {JSON_LINES}.")
            if media_type != JSON and self.split_type != "Line":
                raise InvalidJob(f"Filters and joins of {media_type} need --split-type Line.")
        if self.join_source == "Input" and input_type != reply_type:
            raise InvalidJob("--join-source Input needs --accept to equal --content-type.")
        if self.split_type != self.assemble_with:
            raise InvalidJob(
                "Filters and joins need --split-type and --assemble-with both Line, or both None."
            )

    def _check_choice(self, name: str, choices: tuple[str, ...]) -> None:
        if getattr(self, name) not in (None, *choices):
            raise self._refusal(name, f"must be {' or '.join(choices)}")

    def _check_range(self, name: str, low: int, high: int) -> None:
        if getattr(self, name) is not None and not low <= getattr(self, name) <= high:
            raise self._refusal(name, f"must be {low} to {high}")

    def _check_header(self, name: str) -> None:
        value = getattr(self, name) or ""
        if not (value.isascii() and value.isprintable() and len(value) <= 256):
            raise self._refusal(name, "must be up to 256 printable ASCII characters")

    def _check_filter(self, name: str) -> None:
        if len(getattr(self, name)) > _MOST_FILTER_CHARACTERS:
            raise self._refusal(name, f"may have {_MOST_FILTER_CHARACTERS} characters at most")
        try:
            JsonPath(getattr(self, name))
        except ValueError as error:
            raise self._refusal(name, str(error)) from None

    def _refusal(self, name: str, rule: str) -> InvalidJob:
        return InvalidJob(f"--{name.replace('_', '-')} is {getattr(self, name)!r}, but {rule}.")
