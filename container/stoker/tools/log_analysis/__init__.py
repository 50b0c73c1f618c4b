"""Reading a server's log afterwards: its events, and what they add up to."""

from stoker.tools.log_analysis._events import (
    CONTINUATION,
    EPOCH,
    Selection,
    format_time,
    parse_line,
    parse_lines,
    parse_since,
)
from stoker.tools.log_analysis._files import Compressed, read_lines
from stoker.tools.log_analysis._summary import Summary
