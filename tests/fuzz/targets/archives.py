"""Any archive opens inside its scratch folder, or is refused with a reason.

An input describes an archive, since random bytes would never get past a checksum: a byte for the
format, a line of byte pairs that damage it, and then `KIND NAME CONTENT` on each line.
"""

import io
import os
import stat
import sys
import tarfile
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

from stoker.common._errors import StartError
from stoker.model._torchserve_config import read_config
from stoker.model._unpack import open_model
from stoker_handler._errors import LoadError
from stoker_handler._layout import find_script, read_manifest, refuse_lost_script

warnings.simplefilter("ignore")
_MANIFEST = b'f MAR-INF/MANIFEST.json {"model":{"handler":"h.py","configFile":"c.yaml"}}\n'
SEEDS = [
    b"0\nd top \nf top/code/inference.py def model_fn(\nf top/.DS_Store x\nl top/w code\n",
    b"1\nf a/inferenc.py x\nh b a/inferenc.py\nl a/up ..\nl c a/up/..\nl loop loop\n",
    b"2\n" + _MANIFEST + b"f c.yaml {batchSize: 4, clientTimeoutInMills: 9, day: 2024-01-31}\n",
    b"2\n" + _MANIFEST + b'f c.yaml \nf config.properties models={"model":{"1.0":{"a":1}}}\n',
    b"2\x08\x01\nf a\\b x\nl c a\nf ../out x\n",
    b"3\x30\x80\nf model.tar.gz x\n",
    b"0\nf model_store/a.mar x\nf model_store/b.mar x\n",
]
_TAR_TYPES = {b"d": tarfile.DIRTYPE, b"l": tarfile.SYMTYPE, b"h": tarfile.LNKTYPE}
_sandboxes = []


def _stay_inside(event, arguments):
    """Stops a stray write before it happens."""
    if not _sandboxes:
        return
    if event == "os.symlink":
        path = os.path.dirname(arguments[1])  # noqa: PTH120
    elif event in ("os.mkdir", "os.chmod") or (event == "open" and arguments[2] & os.O_CREAT):
        path = arguments[0]
    else:
        return
    if "\0" not in str(path):
        assert Path(os.path.realpath(path)).is_relative_to(_sandboxes[0]), (event, path)


sys.addaudithook(_stay_inside)
sys.dont_write_bytecode = True  # Or a late import would count as such a write.


def _tar(members, mode):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode) as tar:
        for kind, name, content in members:
            member = tarfile.TarInfo(os.fsdecode(name))
            member.type = _TAR_TYPES.get(kind, tarfile.REGTYPE)
            if member.isfile():
                member.size = len(content)
            else:
                member.linkname = os.fsdecode(content)
            tar.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def _zip(members, compression):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for kind, name, content in members:
            member = zipfile.ZipInfo(name.decode("latin-1") + "/" * (kind == b"d"))
            member.external_attr = stat.S_IFLNK << 16 if kind == b"l" else 0
            archive.writestr(member, content, compression)
    return stream.getvalue()


_FORMATS = (
    (_tar, "w"),
    (_tar, "w:gz"),
    (_zip, zipfile.ZIP_DEFLATED),
    (_zip, zipfile.ZIP_STORED),
)


def _build(data):
    damage, *lines = data[1:].split(b"\n")
    members = [parts for line in lines[:20] if len(parts := line.split(b" ", 2)) == 3]
    pack, option = _FORMATS[data[0] % len(_FORMATS)]
    archive = bytearray(pack([member for member in members if member[1].strip(b"\0")], option))
    for place, mask in zip(damage[::2], damage[1::2], strict=False):
        archive[place % len(archive)] ^= mask
    return archive


def check(data):
    if not data:
        return
    with tempfile.TemporaryDirectory() as name, suppress(StartError, LoadError, OSError):
        archive, scratch = Path(name, "model.tar.gz"), Path(name, "scratch").resolve()
        archive.write_bytes(_build(data))
        scratch.mkdir()
        _sandboxes.append(scratch)
        try:
            folder, mar = open_model(archive, scratch, lambda archive, took_s: None)
        finally:
            _sandboxes.clear()
        for path in (folder, *scratch.rglob("*")):
            assert Path(os.path.realpath(path)).is_relative_to(scratch), path
        if manifest := read_manifest(folder):
            _read_settings(folder, manifest, mar)
        elif not find_script(folder):
            refuse_lost_script(folder)


def _read_settings(folder, manifest, mar):
    name = str(manifest["model"].get("configFile"))
    if not name.startswith("/") and ".." not in name:  # Nothing outside is read, either.
        config = read_config(folder, manifest, mar, {})
        assert isinstance(config.requirements, str | None)
