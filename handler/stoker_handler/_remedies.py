"""What to do about errors that come from the packages around a handler, not from its code."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from stoker_handler._errors import LoadError
from stoker_handler._text import shortened

_EXTRAS = {
    "ts": "torchserve",
    "captum": "vision",
    "torchvision": "vision",
    "sagemaker_inference": "sagemaker",
    "sagemaker_pytorch_serving_container": "sagemaker",
    "mms": "mms",
    "huggingface_hub": "transformers",
    "sentence_transformers": "transformers",
    "transformers": "transformers",
}
_ON_THE_HUGGING_FACE_IMAGE = ("accelerate", "diffusers", "peft", "sentencepiece", "torchaudio")
_THAT_IMAGE = "use the image that `./build_and_push.sh --huggingface` makes"
_WEIGHTS_ONLY = re.compile(r"Weights only load failed|Cannot use ``weights_only=True``")
_PICKLED_IN_MAIN = re.compile(
    r"Can't get attribute '(\w+).*(?:stoker\.|__main__)|'__main__' has no \w+ '(\w+)"
)
_VERSION_ERRORS = (ImportError, AttributeError, TypeError, KeyError)

OLDER_TRANSFORMERS = (
    "A handler for AWS's last Hugging Face image needs transformers 4.49, and `transformers<5` is "
    f"not enough. Add `transformers==4.49.0` to the model's code/requirements.txt, or "
    f"{_THAT_IMAGE}."
)


@contextmanager
def naming_remedies() -> Iterator[None]:
    """For the steps of a load."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        if not (remedy := remedy_for(error)):
            raise
        cause = shortened(str(error).strip().partition("\n")[0], 300).rstrip(". ")
        raise LoadError(f"{type(error).__name__}: {cause}. {remedy}") from error


def remedy_for(error: BaseException) -> str | None:
    text = "".join(traceback.format_exception_only(error))  # Unlike str(), this cannot raise.
    if _WEIGHTS_ONLY.search(text):
        return (
            "Since 2.6, torch.load refuses a file that holds more than weights. If you trust this "
            "one, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
        )
    if isinstance(error, AttributeError) and (pickled := _PICKLED_IN_MAIN.search(text)):
        name = pickled[1] or pickled[2]
        return (
            f"The file was pickled by a script that defined {name} in __main__. If that script "
            "is beside the handler, name it: STOKER_MAIN_MODULE=train, for train.py. It is then "
            f"imported. Otherwise copy {name} into the handler."
        )
    if isinstance(error, ModuleNotFoundError) and not str(error.name).startswith("transformers."):
        return _how_to_install(str(error.name))
    if isinstance(error, _VERSION_ERRORS) and _may_want_older_transformers(error):
        return OLDER_TRANSFORMERS
    return None


def _how_to_install(module: str) -> str:
    if module in _EXTRAS:
        return f"Install Stoker with its `{_EXTRAS[module]}` extra."
    if module == "sagemaker_huggingface_inference_toolkit":
        # Its own requirements would bring in speech libraries and an old numpy.
        return (
            "Install Stoker with its `sagemaker` and `mms` extras, and then `pip install --no-deps "
            f"sagemaker-huggingface-inference-toolkit`. {OLDER_TRANSFORMERS}"
        )
    other_way = f", or {_THAT_IMAGE}" if module in _ON_THE_HUGGING_FACE_IMAGE else ""
    return f"Add its package to the model's code/requirements.txt{other_way}."


def _may_want_older_transformers(error: Exception) -> bool:
    version = getattr(sys.modules.get("transformers"), "__version__", "0.0")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) <= (4, 49):
        return False
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    modules.append(type(getattr(error, "obj", None)).__module__)
    return "transformers" in str(error) or any(str(m).startswith("transformers.") for m in modules)
