"""The front of `stoker torchserve`. No other command imports this."""

from stoker.front.torchserve._catalog import Catalog
from stoker.front.torchserve._errors import reworded
from stoker.front.torchserve._ports import serve_ports
