"""Cutting the metadata out of a PNG or JPEG. Pillow refuses a whole file over a flaw in it."""

from stoker_handler._codecs.text import Body

_PNG = b"\x89PNG\r\n\x1a\n"
# What bears on the picture: its pixels, transparency, rotation and frames.
_PNG_CHUNKS_KEPT = (b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"eXIf", b"acTL")
_JPEG = b"\xff\xd8"
_START_OF_SCAN = 0xDA
_JPEG_SEGMENTS_KEPT = (b"Exif\0\0", b"Adobe")  # Rotation, and the colour space.


def without_metadata(body: Body) -> bytearray | None:
    """None if there is nothing to cut."""
    if body.startswith(_PNG):
        bare = _bare_png(body)
    elif body.startswith(_JPEG):
        bare = _bare_jpeg(body)
    else:
        return None
    return bare if len(bare) < len(body) else None


def _bare_png(body: Body) -> bytearray:
    bare, start = bytearray(_PNG), len(_PNG)
    while (kind := body[start + 4 : start + 8]).isalpha():
        end = start + 12 + int.from_bytes(body[start : start + 4], "big")
        if kind in _PNG_CHUNKS_KEPT:
            bare += body[start:end]
        start = end
    return bare + body[start:]


def _bare_jpeg(body: Body) -> bytearray:
    bare, start = bytearray(_JPEG), len(_JPEG)
    while start + 4 < len(body) and body[start] == 0xFF and body[start + 1] != _START_OF_SCAN:
        end = start + 2 + int.from_bytes(body[start + 2 : start + 4], "big")
        is_metadata = 0xE0 <= body[start + 1] <= 0xEF
        if not is_metadata or body.startswith(_JPEG_SEGMENTS_KEPT, start + 4):
            bare += body[start:end]
        start = end
    return bare + body[start:]
