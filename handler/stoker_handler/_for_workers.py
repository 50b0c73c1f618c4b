"""What only the processes that run a handler may import from this package."""

from stoker_handler._awaiting import Bridge, event_loop, in_one_task, pause
from stoker_handler._batching import Batcher
from stoker_handler._context import Context
from stoker_handler._dialects import import_handler
from stoker_handler._dialects.protocol import Handler
from stoker_handler._remedies import naming_remedies, remedy_for
