"""A model that is ready to be loaded."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Model:
    folder: str
    name: str = "model"
    # Settings from the model's own configuration: each name's text, and the file that gave it.
    settings: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    # Variables that its template needs on top of the server's.
    environ: Mapping[str, str] = field(default_factory=dict)
    version: str = "1.0"
    # The interpreter for its template: another than the server's if it has requirements.
    python: str = sys.executable
    alias: str = "model"  # The name of its folder or archive, to which it answers too.
    is_torchserve: bool = False  # Its manifest names a handler.
    suits_hugging_face: bool = False  # Its files may have been made for AWS's Hugging Face image.
    has_sequences: bool = False  # TorchServe's sequenceBatching: every call belongs to a session.
