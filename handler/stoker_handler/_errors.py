"""The exceptions that pass between a handler and the server."""


class RequestError(Exception):
    """A deliberate refusal. The caller gets its status, code and text."""

    status = 500
    code = "handler_error"
    # Set by Stoker alone.
    is_inferred = False  # It stands for another exception of the handler's, which may be a bug.
    quotation = ""  # A part of its text that comes from the body, and so must not be logged.


class BadInput(RequestError, ValueError):
    """The request's body is at fault. The caller gets a 400 with this text."""

    status = 400
    code = "bad_input"


class TooLong(BadInput):
    code = "context_length_exceeded"  # OpenAI's, which some clients look for.


class NoSuchFunction(RequestError):
    status = 404
    code = "not_found"

    def __init__(self, name: str) -> None:
        task = "text-generation" if name == "chat_fn" else "sentence-embeddings"
        super().__init__(
            f"This route needs a script with a {name}, or no script and HF_TASK={task}."
        )


def bad_input_quoting(before: str, quotation: str, after: str) -> BadInput:
    error = BadInput(before + quotation + after)
    error.quotation = quotation
    return error


class NotAcceptable(RequestError):
    """No reply type fits the Accept header. The caller gets a 406 with this text."""

    status = 406
    code = "not_acceptable"


class UnsupportedMediaType(RequestError):
    """The body's Content-Type cannot be read. The caller gets a 415 with this text."""

    status = 415
    code = "unsupported_media_type"


class SessionNotFound(RequestError):
    status = 400
    code = "session_not_found"


class SessionLost(RequestError):
    status = 410
    code = "session_lost"


class TooManySessions(RequestError):
    status = 503
    code = "too_many_sessions"


class WorkerBroken(RequestError):
    """Something of Stoker's own in this worker has failed for good, so the worker is replaced."""


class LoadError(Exception):
    """The model cannot be loaded, and the text says why better than a traceback would."""

    cause: str | None = None


class HandlerNotFound(LoadError):
    cause = "handler_not_found"


class Cancelled(BaseException):
    """Raised inside a handler when nobody is waiting for its answer any more.

    Like KeyboardInterrupt, it passes through `except Exception` and runs `finally` blocks.
    """
