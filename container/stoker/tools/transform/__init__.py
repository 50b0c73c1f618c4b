"""Batch transform on this machine: what the host does to a container during a job."""

from stoker.tools.transform._container import Container
from stoker.tools.transform._errors import FileFailed, JobFailed, counted
from stoker.tools.transform._plan import Plan, common_type, make_plan, type_of_input
from stoker.tools.transform._runner import Runner
from stoker.tools.transform._source import Source
