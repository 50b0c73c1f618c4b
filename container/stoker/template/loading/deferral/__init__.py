"""Running an unchanged model_fn before the fork, with its uploads to the GPU put off until after.

What a load sends to the GPU stays on the host, and answers as if it had gone. Only what is known to
give the same result there is allowed: creation, copies, casts and views. Anything else ends the
attempt, and the model is then loaded in each worker.
"""

from stoker.template.loading.deferral._attempt import CannotDefer
from stoker.template.loading.deferral._deferral import Deferral
