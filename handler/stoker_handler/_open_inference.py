"""What the front and a worker both know of the Open Inference Protocol."""

from collections.abc import Mapping

from stoker_handler._errors import BadInput
from stoker_handler._media_types import parameter_of

JSON_SIZE_HEADER = "Inference-Header-Content-Length"
# SageMaker drops that header, so there the size is a parameter of this type.
SAGEMAKER_TYPE = "application/vnd.sagemaker-triton.binary+json"
NO_INPUTS = 'The request has no inputs. Send {"inputs": [{"name", "shape", "datatype", "data"}]}.'


def json_size_bytes(headers: Mapping[str, str], body_bytes: int) -> int:
    """How much of the body is JSON. Tensors' bytes follow it."""
    declared = headers.get(JSON_SIZE_HEADER.upper())
    declared = declared or parameter_of(headers.get("CONTENT-TYPE"), "json-header-size")
    if not declared:
        return body_bytes
    if not (declared.isdecimal() and len(declared) < 19 and int(declared) <= body_bytes):
        raise BadInput(f"The JSON's declared size must be a number up to the body's {body_bytes}.")
    return int(declared) or body_bytes
