"""The pre-flight drill of `stoker check`: measuring a model on a real server, and judging it."""

from stoker.tools.check._answers import TOLERANCE, Answer, difference, in_common, without_clocks
from stoker.tools.check._budget import Budget
from stoker.tools.check._caller import Caller
from stoker.tools.check._contrast import OtherServer
from stoker.tools.check._drill import Drill, is_evidence
from stoker.tools.check._findings import Finding, Terms, Verdict
from stoker.tools.check._growth import find_growth
from stoker.tools.check._judge import judge, recommended_settings
from stoker.tools.check._judge_start import clears_the_handler, may_be_the_forks_fault
from stoker.tools.check._record import Record, Sample
from stoker.tools.check._tracing import compare_loads, trace_leak
