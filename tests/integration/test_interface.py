"""No name that a release documented may go."""

import pytest

from tests.harness import ROOT
from tests.interface import KINDS

RELEASED = (ROOT / "tests" / "released_names.txt").read_text().splitlines()


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.cuda] * ("gpu" in kind)) for kind in KINDS]
)
def test_every_released_name_is_still_there(kind, tmp_path):
    released = {line.partition(": ")[2] for line in RELEASED if line.startswith(f"{kind}: ")}
    assert released
    assert released - set(KINDS[kind](tmp_path)) == set()
