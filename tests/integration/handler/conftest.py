from tests.unit.handler.conftest import load  # noqa: F401
