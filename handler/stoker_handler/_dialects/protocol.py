"""What every dialect offers."""

from collections.abc import Sequence
from typing import Any, Protocol

from stoker_handler._context import Context
from stoker_handler._protocol import HandlerRequest, Result


class Handler(Protocol):
    """A user's model, whatever its dialect. Creating one imports the user's code, and no more."""

    dialect: str
    path: str | None  # Of the user's code, if there is any.
    always_batches: bool  # Even a lone request goes to `predict_batch`.
    reads_rows: bool  # It makes one tensor of JSON Lines of numbers, and answers a line for each.
    reads_instances: bool  # It takes Vertex AI's request whole, and writes the reply whole.

    @property
    def can_preload(self) -> bool:
        """Whether `preload` has anything to do."""

    @property
    def is_async(self) -> bool:
        """Whether a request awaits anything. It is known once the model has loaded."""

    def batch_size(self, requested: int | None) -> int:
        """The most requests in one batch, for this `max_batch_size` setting."""

    def preload(self, context: Context) -> None:
        """Read weights into host memory. Must not touch the GPU, as a fork may follow."""

    def load(self, context: Context) -> None:
        """Make the model ready on `context.device`."""

    def signature(self) -> dict[str, Any]:
        """The Open Inference Protocol's `inputs` and `outputs`, if the model declares them."""

    def decode(self, request: HandlerRequest, context: Context, /) -> Any:
        """The data to predict from, or Lines if there is to be a prediction for each line."""

    def predict(self, data: Any, context: Context, /) -> Any: ...

    def predict_batch(self, items: list[Any], context: Context, /) -> Sequence[Any]:
        """A prediction or an exception for each item."""

    def encode(self, prediction: Any, request: HandlerRequest, context: Context, /) -> Result: ...

    def check_health(self, context: Context) -> None:
        """Raise if the model can no longer serve."""
