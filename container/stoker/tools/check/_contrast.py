"""Comparing answers with those of the server that the model is moving from."""

from stoker.tools._client import CallFailed
from stoker.tools.check._answers import Answer, difference, has_values, in_common, without_clocks
from stoker.tools.check._caller import Caller
from stoker.tools.check._record import Contrast, Sample


class OtherServer:
    def __init__(self, url: str, deadline_s: float, tolerance: float) -> None:
        self.url = url
        self._caller = Caller(url, deadline_s)
        self._tolerance = tolerance

    def is_listening(self) -> bool:
        try:
            self._caller.client.get("")
        except CallFailed as failure:
            return not failure.is_unreachable
        return True

    def contrast(self, sample: Sample, ours: Answer, usual: Answer) -> Contrast:
        """`usual` is what repeats of our own answer."""
        call, theirs = self._caller.call(sample)
        if call.error:
            return Contrast(sample.name, failure=call)
        extra = [path for path in ours if path not in theirs]
        if not extra and not difference(theirs, ours, self._tolerance):
            return Contrast(sample.name)
        # What the other server does not repeat, nobody can rely on.
        call, again = self._caller.call(sample)
        if call.error:
            return Contrast(sample.name, failure=call)
        steady = in_common(theirs, again)
        steady = without_clocks(steady) | {path: steady[path] for path in steady.keys() & usual}
        change = difference(steady, ours, self._tolerance)
        if not change and extra and theirs.keys() == again.keys() and has_values(steady):
            change = f"{extra[0]} is new"
        return Contrast(sample.name, change, is_random=not has_values(steady))
