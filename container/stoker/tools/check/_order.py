"""Telling an answer that depends on earlier calls from one that is random. No I/O.

A random part differs between two new workers that are given the same calls. A part that depends on
earlier calls does not, and yet differs between two places in those calls.
"""

from dataclasses import dataclass, field
from itertools import combinations

from stoker.tools.check._answers import Answer, difference, in_common


@dataclass
class Sequence:
    """Calls for a new worker, and what their answers have had in common each time."""

    samples: list[int] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)

    def add_replay(self, answers: list[Answer]) -> None:
        pairs = zip(self.answers or answers, answers, strict=True)
        self.answers = [in_common(*pair) for pair in pairs]


def find_dependence(sequences: list[Sequence]) -> tuple[int, str] | None:
    """A sample whose answer differs from one place to another, and how."""
    by_sample: dict[int, list[Answer]] = {}
    for sequence in sequences:
        for sample, answer in zip(sequence.samples, sequence.answers, strict=False):
            by_sample.setdefault(sample, []).append(answer)
    for sample, answers in by_sample.items():
        for earlier, later in combinations(answers, 2):
            if change := difference({p: v for p, v in earlier.items() if p in later}, later):
                return sample, change
    return None
