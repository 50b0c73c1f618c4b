"""The front's end of each process that it starts. Unlike the rest of ipc, it needs gevent."""

from stoker.ipc.parent._events import AsyncResult, Event
from stoker.ipc.parent._exit_reason import explain_exit
from stoker.ipc.parent._output import Output, Text
from stoker.ipc.parent._process import Process
from stoker.ipc.parent._turns import give_way
