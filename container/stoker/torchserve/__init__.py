"""What `stoker torchserve` is asked to do, as TorchServe's flags and files say it."""

from stoker.torchserve._orders import Order, Refusal, locate
from stoker.torchserve._plan import Plan, Port, make_plan
from stoker.torchserve._properties import Properties, read_properties
from stoker.torchserve._tokens import KEY_FILE, Tokens
