from mms.service import PredictionException
from sagemaker_huggingface_inference_toolkit import decoder_encoder

ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"


def model_fn(model_dir):
    return None


def transform_fn(model, body, content_type, accept, context):
    data = decoder_encoder.decode(body, content_type)
    if not data["inputs"]:
        raise PredictionException("empty", 422)
    context.set_response_header(0, ATTRIBUTES, context.get_request_header(0, ATTRIBUTES))
    context.metrics.add_metric("Length", len(data["inputs"]), None, "count")
    return decoder_encoder.encode(data, accept), accept
