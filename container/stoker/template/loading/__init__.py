"""Loading a model so that it can be forked."""

from stoker.template.loading._after_fork import AfterFork
from stoker.template.loading._fork_safety import fork
from stoker.template.loading._stages import StagedLoad
