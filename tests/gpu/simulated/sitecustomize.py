"""Installs the simulated operators in any process that goes on to import their library."""

import importlib.util
import sys

NAMESPACES = {"torch": "aten", "torchvision": "torchvision"}


class InstallAfterTorch:
    is_searching = False

    def find_spec(self, name, path=None, target=None):
        if name not in NAMESPACES or self.is_searching:
            return None
        self.is_searching = True
        spec = importlib.util.find_spec(name)
        self.is_searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            importlib.import_module("simulated_operators").install(NAMESPACES[name])

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, InstallAfterTorch())
