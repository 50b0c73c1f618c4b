"""What all models on this machine share: its GPUs, memory and cores."""

from stoker.host._host import Host
