"""What all models on this machine share: its GPUs, memory and cores."""

from stoker.host._budget import Budget
from stoker.host._host import Host
from stoker.host._threads import in_a_thread
