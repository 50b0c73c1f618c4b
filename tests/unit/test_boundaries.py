"""The one import rule that import-linter, in `make lint`, cannot state briefly."""

import ast

from tests.harness import ROOT

# stoker_handler's own __init__ is for handlers, so the server has these instead.
FOR_THE_SERVER = ("stoker_handler._for_server", "stoker_handler._for_workers")


def private_imports(path, root):
    """Those that reach past another package's __init__."""
    home = ".".join(path.relative_to(root).parent.parts) + "."
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                package, is_private, _ = f"{node.module}.{alias.name}".partition("._")
                if (
                    is_private
                    and not home.startswith(f"{package}.")
                    and package.startswith("stoker")
                    and node.module not in FOR_THE_SERVER
                ):
                    yield f"{path}: {node.module}"


def test_a_package_is_imported_only_through_its_init():
    paths = [
        (p, ROOT / root) for root in ("container", "infra") for p in (ROOT / root).rglob("*.py")
    ]
    assert paths
    assert not [found for each in paths for found in private_imports(*each)]


def test_reaching_past_an_init_is_noticed(tmp_path):
    (path := tmp_path / "stoker" / "front" / "_a.py").parent.mkdir(parents=True)
    path.write_text("from stoker.pool._pool import Pool\nfrom stoker.front._b import B")
    assert len(list(private_imports(path, tmp_path))) == 1
