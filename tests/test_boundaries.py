"""The import boundaries of docs/architecture.md."""

import ast
import re

import pytest

from tests.harness import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT / root).with_suffix("").parts).removesuffix(".__init__"): path
    for root in ("container", "handler", "infra")
    for path in (ROOT / root).rglob("*.py")
}
POLICY = (
    r"stoker\.pool\.policy\.|stoker\.ipc\.parent\._(output|exit_reason)"
    r"|stoker\.tools\.check\._(judge|growth|findings|answers|record)"
)
# Which modules, what they must not import, and whether that also goes for what they import.
RULES = {
    "handlers never need the server": (r"stoker_handler", r"stoker(_aws)?(\.|$)", True),
    "the front runs no torch or user code, and unpickles nothing": (
        r"stoker\.(arbiter|front|pool|host|metrics)\.",
        r"(torch|numpy|pickle|pynvml|stoker\.worker|stoker_handler\._dialects)(\.|$)",
        True,
    ),
    "workers are free of gevent": (
        r"stoker\.(worker|template|monitor)\.",
        r"(gevent|gunicorn|flask|stoker\.(front|pool))(\.|$)",
        True,
    ),
    "the pool knows nothing of HTTP": (r"stoker\.pool\.", r"flask|gunicorn|stoker\.front", True),
    "policy does no I/O and reads no clock": (
        POLICY,
        r"(os|time|socket|gevent|psutil|pathlib|stoker\.pool\.(_pool|io))(\.|$)",
        False,
    ),
}
# The front loads the package that exports Context, but never asks one for its device.
ON_FIRST_USE = {"stoker_handler._context": {"torch"}}


def imports_of(module):
    tree = ast.parse(SOURCES[module].read_text())
    tree.body = [
        node
        for node in tree.body
        if "TYPE_CHECKING" not in ast.unparse(getattr(node, "test", ast.Pass()))
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import, which this cannot follow"
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def reachable_from(module):
    found, pending = set(), [module]
    while pending:
        module = pending.pop()
        new = {*imports_of(module), module.rpartition(".")[0]} - found  # Its package runs too.
        new -= ON_FIRST_USE.get(module, set())
        found |= new
        pending += new & SOURCES.keys()
    return found


@pytest.mark.parametrize("rule", RULES)
def test_import_boundary(rule):
    subjects, forbidden, is_transitive = RULES[rule]
    modules = [module for module in SOURCES if re.match(subjects, module)]
    assert modules
    reach = reachable_from if is_transitive else imports_of
    assert not [(m, name) for m in modules for name in reach(m) if re.match(forbidden, name)]


def test_imports_are_followed_through_packages():
    assert "stoker_handler._dialects.sagemaker" in reachable_from("stoker.worker._loading")
    assert "stoker_handler._context" in reachable_from("stoker_handler._errors")
