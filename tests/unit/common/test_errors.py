import json

import pytest

from stoker.common import Failure


@pytest.mark.parametrize("filler", ["x", "é", "\x00", "\ud800"], ids=ascii)
def test_a_long_error_keeps_both_its_ends(filler):
    body = Failure("handler_error", f"predict_fn raised {filler * 9000} the cause").body("id")
    message = json.loads(body)["error"]["message"]
    assert 1500 < len(body) <= 2048
    assert message.startswith("predict_fn raised") and message.endswith("the cause")
