"""Turning the MODEL argument into a folder that a template can load."""

from stoker.model._model import Model
from stoker.model._prepare import default_source, prepare_model
