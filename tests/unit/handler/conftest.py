import sys

import pytest

from tests.local_handler import Local, write_files


@pytest.fixture
def load(tmp_path_factory, monkeypatch):
    """Load a model from a script, or from files by name. Its modules are forgotten afterwards."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    root = tmp_path_factory.mktemp("models")

    def forget():
        sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(root))]
        for name, module in list(sys.modules.items()):
            if module and str(vars(module).get("__file__")).startswith(str(root)):
                del sys.modules[name]

    def load(files, **options):
        forget()
        files = {"code/inference.py": files} if isinstance(files, str) else files
        folder = root / str(len(list(root.iterdir())))
        folder.mkdir()
        return Local(write_files(folder, files), **options)

    yield load
    forget()
