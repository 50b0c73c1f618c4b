"""`stoker tune`: trying settings under load, and choosing the best."""

from stoker.tools.tune._chart import draw_chart
from stoker.tools.tune._measure import ANSWER_CHANGED, EventTally, Meter
from stoker.tools.tune._search import Choice, Machine, Search, Trial
