"""Filling torch.compile's cache from what `stoker compile` has stored with the model.

It is a copy of torch's folder. torch.compiler.save_cache_artifacts would leave out the CPU's
compiled kernels, which are what takes the time there.
"""

import getpass
import hashlib
import logging
import os
import platform
import re
import tempfile
import zipfile
from pathlib import Path

import torch

from stoker.common import COMPILE_CACHE_FOLDER, COMPILE_CACHE_STAMP_VARIABLE

_log = logging.getLogger("stoker")


def load_compile_cache(model_dir: str) -> None:
    """Call before the handler is imported, which may import torch's compiler."""
    stored = sorted(Path(model_dir, COMPILE_CACHE_FOLDER).glob("*.zip"))
    if stamp := os.environ.get(COMPILE_CACHE_STAMP_VARIABLE):  # A new cache is being made.
        Path(stamp).write_text(_machine())
    elif fitting := [path for path in stored if path.name.startswith(_machine())]:
        for path in fitting:  # One for each kind of GPU. torch tells their entries apart.
            try:
                _unpack(path)
            except Exception as error:  # Each kind of damage raises its own.
                _log.warning("%s cannot be used, so the model is compiled anew: %s", path, error)
    else:
        if stored:
            what = "%s/ has nothing for this machine (%s). Run `stoker compile` on one like it."
            _log.warning(what, COMPILE_CACHE_FOLDER, _machine())
        return
    # torch would otherwise test the processor's instructions, in a process that imports torch.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


def _machine() -> str:
    """What the kernels are built for, and torch does not check: -march=native, and its own ABI."""
    lines = re.findall(r"(?m)^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text())
    instructions = " ".join([platform.machine(), *sorted(set(" ".join(lines).split()))])
    python = ".".join(platform.python_version_tuple()[:2])
    processor = hashlib.sha256(instructions.encode()).hexdigest()[:12]
    return f"torch{torch.__version__}-python{python}-cpu{processor}"


def _unpack(archive: Path) -> None:
    usual = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    chosen = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or usual)
    with zipfile.ZipFile(archive) as entries:
        for name in entries.namelist():
            folder = usual if name.startswith("precompiled_headers/") else chosen  # As torch does.
            if not (name.endswith("/") or (folder / name).exists()):
                folder.mkdir(parents=True, exist_ok=True)
                # Another process may be reading the cache, and must not find half a file.
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    extracted = Path(entries.extract(name, scratch))
                    target = folder / extracted.relative_to(scratch)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    extracted.replace(target)
