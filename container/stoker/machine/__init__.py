"""What all models on this machine share: its GPUs, memory and cores."""

from stoker.machine._budget import Budget
from stoker.machine._machine import Machine
from stoker.machine._threads import in_a_thread
