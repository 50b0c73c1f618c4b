"""Running an unchanged model_fn before the fork, with its work on the GPU put off until after.

What a load sends to the GPU stays on the host, as a stand-in that answers as if it had gone. A call
that gives the same bits on any device is carried out there. Any other is recorded, for each worker
to replay on its GPU. What can be neither ends the attempt, and each worker then loads the model.
"""

from stoker.template.loading.deferral._attempt import CannotDefer
from stoker.template.loading.deferral._deferral import Deferral
