"""The models that a front serves: just one, or a store's, which come and go."""

from stoker.front.models._entry import Entry
from stoker.front.models._models import Models, OneModel, has_version
from stoker.front.models._registry import Registry, as_load_failure
from stoker.front.models._reloading import ReloadingModel
