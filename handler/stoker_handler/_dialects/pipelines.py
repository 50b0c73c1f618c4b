"""transformers pipelines: choosing the task, loading one, and calling it on requests' data."""

import base64
import os
import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

from stoker_handler._codecs.images import is_image, read_image
from stoker_handler._dialects.sentences import EMBEDDINGS, SENTENCE_TASKS, SentencePipeline
from stoker_handler._errors import (
    BadInput,
    HandlerNotFound,
    LoadError,
    RequestError,
    bad_input_quoting,
)
from stoker_handler._layout import (
    is_for_sentences,
    list_files,
    read_transformers_config,
    trusts_remote_code,
)
from stoker_handler._remedies import OLDER_TRANSFORMERS

# By the end of an architecture's name. The first match counts.
_TASKS = {
    "TapasForQuestionAnswering": "table-question-answering",
    "ForQuestionAnswering": "question-answering",
    "ForTokenClassification": "token-classification",
    "ForSequenceClassification": "text-classification",
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "GPT2LMHeadModel": "text-generation",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "Segmentation": "image-segmentation",
    "ForDepthEstimation": "depth-estimation",
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "WhisperForConditionalGeneration": "automatic-speech-recognition",
    "ForConditionalGeneration": "text2text-generation",
    "MTModel": "text2text-generation",
    "EncoderDecoderModel": "text2text-generation",
    "T5WithLMHeadModel": "text2text-generation",
}
# Those whose answers are the same with padding as without. Embeddings, for one, would keep it.
BATCHED_TASKS = (
    "text-classification",
    "sentiment-analysis",
    "token-classification",
    "ner",
    "fill-mask",
    "image-classification",
)
_GONE_IN_VERSION_5 = re.compile(
    r"(visual-)?question-answering|summarization|translation|text2text|image-to-(text|image)"
)
_MEDIA_PROCESSORS = ("image_processor", "feature_extractor", "processor")  # Not in every version.
_MEDIA_KEYS = frozenset(("image", "images", "image_url", "audio", "video", "videos", "url", "path"))


def task_of(folder: Path) -> str:
    task = os.environ.get("HF_TASK", "").strip()
    if task == "text-to-image" or (not task and (folder / "model_index.json").exists()):
        raise LoadError("A diffusers model has no default loader. Give it a model_fn.")
    if is_for_sentences(folder) and task in ("", *SENTENCE_TASKS):
        return task or EMBEDDINGS
    config = read_transformers_config(folder)
    if config is None and not (folder / "config.json").exists():
        raise HandlerNotFound(
            f"Sought transformers' config.json in {folder}, or HF_MODEL_ID; found "
            f"{list_files(folder)}."
        )
    architecture = ((config or {}).get("architectures") or ["not given"])[0]
    task = task or next((_TASKS[end] for end in _TASKS if architecture.endswith(end)), "")
    if not task:
        raise LoadError(
            f"The architecture in config.json, {architecture}, does not tell the task. Set "
            "HF_TASK, for example to feature-extraction."
        )
    return task


def load_pipeline(task: str, model_dir: str, device: Any) -> Any:
    if task in SENTENCE_TASKS:
        return SentencePipeline(task, model_dir, device)
    import transformers
    from transformers.pipelines import check_task

    try:
        check_task(task)
    except KeyError as error:
        if _GONE_IN_VERSION_5.match(task):
            raise LoadError(
                f"transformers {transformers.__version__} has no {task} pipeline. "
                + OLDER_TRANSFORMERS
            ) from None
        if not trusts_remote_code():  # Such code may bring a task of its own.
            raise LoadError(f"HF_TASK: {error.args[0]}") from None
    pipeline: Any = transformers.pipeline
    return pipeline(task, model=model_dir, device=device, trust_remote_code=trusts_remote_code())


def call_pipeline(model: Any, data: Any, **ours: Any) -> Any:
    """Call a pipeline, or whatever else a model_fn returned, with `inputs` and `parameters`."""
    inputs, parameters = _take_apart(data, model)
    return _call(model, inputs, parameters | ours)


def call_in_batches(pipeline: Any, items: list[Any]) -> list[Any]:
    """A prediction or a refusal for each item. Single inputs with like parameters share a call."""
    results: dict[int, Any] = {}
    calls: dict[int, tuple[Any, dict[str, Any]]] = {}
    groups: dict[str | int, list[int]] = defaultdict(list)
    can_pad = pipeline.tokenizer is None or pipeline.tokenizer.pad_token is not None
    for index, item in enumerate(items):
        try:
            inputs, parameters = calls[index] = _take_apart(item, pipeline)
        except BadInput as refusal:
            results[index] = refusal
        else:
            is_single = can_pad and (isinstance(inputs, str) or is_image(inputs))
            groups[repr(parameters) if is_single else index].append(index)
    for indexes in groups.values():
        predictions = _call_alike(pipeline, [calls[index] for index in indexes])
        results.update(zip(indexes, predictions, strict=True))
    return [results[index] for index in range(len(items))]


def _call_alike(pipeline: Any, calls: list[tuple[Any, dict[str, Any]]]) -> list[Any]:
    try:
        if len(calls) == 1:
            return [_call(pipeline, *calls[0])]
        parameters = {**calls[0][1], "batch_size": len(calls)}
        predictions = _call(pipeline, [inputs for inputs, _ in calls], parameters)
        # Text classification puts a lone input's label in a list, but not those of several.
        return [[each] if isinstance(each, dict) else each for each in predictions]
    except BadInput as refusal:
        if len(calls) == 1:
            return [refusal]
    return [_call_alike(pipeline, [call])[0] for call in calls]


def _take_apart(data: Any, model: Any) -> tuple[Any, dict[str, Any]]:
    inputs, parameters = data, None
    if isinstance(data, dict):
        parameters = data.get("parameters")
        inputs = data.get("inputs", {k: v for k, v in data.items() if k != "parameters"})
    if not isinstance(parameters, dict | None):
        raise BadInput("`parameters` must be an object.")
    if not is_pipeline(model):
        return inputs, parameters or {}
    if inputs is None or (isinstance(inputs, dict | list | bytes) and not inputs):
        raise BadInput('There are no inputs. Send {"inputs": ..., "parameters": {...}}.')
    if parameters and "num_workers" in parameters:
        raise BadInput("`num_workers` would start processes, so a request may not set it.")
    if any(getattr(model, name, None) for name in _MEDIA_PROCESSORS):
        is_audio = bool(re.search("audio|speech", model.task))
        if not model.task.startswith("text-to-"):
            inputs = _read_media(inputs, is_audio, is_media=True)
        parameters = _read_media(parameters, is_audio, is_media=False)
    return inputs, parameters or {}


def _read_media(value: Any, is_audio: bool, is_media: bool) -> Any:
    """Left a string, a pipeline would fetch it as a URL or open it as a path on the server."""
    if isinstance(value, list):
        return [_read_media(item, is_audio, is_media) for item in value]
    if isinstance(value, dict):
        return {key: _read_media(item, is_audio, key in _MEDIA_KEYS) for key, item in value.items()}
    if is_media and isinstance(value, str):
        try:
            encoded = re.sub(r"^data:[^,]*,|\s", "", value)
            value = base64.b64decode(encoded, validate=True)
        except ValueError:
            raise BadInput(
                "Send an image or sound as the body, or in base64. URLs and paths are not opened."
            ) from None
    if is_media and isinstance(value, bytes):
        if not is_audio:
            return read_image(value)
        if not shutil.which("ffmpeg"):
            raise RequestError("transformers decodes audio with ffmpeg, which is not installed.")
    return value


def _call(model: Any, inputs: Any, parameters: dict[str, Any]) -> Any:
    try:
        return model(inputs, **parameters)
    except Exception as error:
        # A pipeline checks its input in many places, with many classes of error.
        is_misfit = "size of" in str(error) or type(error).__name__ == "PipelineException"
        is_refusal = is_misfit or isinstance(error, ValueError | TypeError | LookupError)
        if is_refusal and is_pipeline(model):
            refusal = bad_input_quoting("The pipeline refused the input: ", str(error), "")
            refusal.is_inferred = True
            raise refusal from error
        raise


def is_pipeline(model: Any) -> bool:
    return any(kind.__module__ == "transformers.pipelines.base" for kind in type(model).__mro__)
