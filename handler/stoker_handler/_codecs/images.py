"""Images, read as a viewer would show them: upright, in 8-bit RGB, and on white."""

from __future__ import annotations

import io
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stoker_handler._codecs.arrays import to_numpy
from stoker_handler._codecs.image_metadata import without_metadata
from stoker_handler._codecs.text import Body
from stoker_handler._errors import BadInput

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 64_000_000
# Those that are written.
FORMATS = {
    "image/png": "PNG",
    "image/jpeg": "JPEG",
    "image/webp": "WEBP",
    "image/tiff": "TIFF",
    "image/bmp": "BMP",
    "image/gif": "GIF",
}
# Pillow reads EPS by running Ghostscript, and IPTC can hold an EPS.
_NEVER_READ = ("EPS", "IPTC")
# Their further frames are a preview, a depth map or layers.
_ONE_PICTURE = ("MPO", "PSD")
_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_STRIP_PIXELS = 1_000_000


def is_image(value: Any) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def read_image(body: Body) -> Image:
    """The bytes decide the format, since callers often mislabel one as another."""
    from PIL import Image

    Image.init()
    formats = [name for name in Image.ID if name not in _NEVER_READ]
    try:
        image = _decode(body, formats)
    except BadInput:
        if not (bare := without_metadata(body)):
            raise
        image = _decode(bare, formats)
    turn = None
    if image.format != "TIFF":  # Pillow has turned that already.
        with suppress(Exception):  # A viewer passes over EXIF that it cannot read.
            turn = _TURNS.get(image.getexif()[_ORIENTATION])
    image = _to_rgb(image)
    return image.transpose(Image.Transpose[turn]) if turn else image


def image_to_tensor(image: Image) -> torch.Tensor:
    """A batch of one, from 0 to 1. It is filled in strips, so there is no second copy."""
    pixels = np.empty((1, 3, image.height, image.width), np.float32)
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        pixels[0, :, top : top + rows] = np.asarray(strip).transpose(2, 0, 1)
    return torch.from_numpy(pixels).div_(255)


def _decode(body: Body, formats: list[str]) -> Image:
    """Nothing of ours goes in the `try`: its failure would be blamed on the caller."""
    from PIL import Image, UnidentifiedImageError

    too_large = BadInput(f"The image has more than {MAX_PIXELS:,} pixels.")
    try:
        image = Image.open(io.BytesIO(body), formats=formats)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        if image.format not in _ONE_PICTURE and getattr(image, "is_animated", False):
            raise BadInput("The image has several frames or pages. Send one.")
        image.load()
    except (BadInput, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadInput("The body is not an image in a format that Pillow knows.") from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        raise BadInput(f"The image is damaged or cut short: {error}") from None
    if image.width * image.height > MAX_PIXELS:  # An icon's size is known only now.
        raise too_large
    return image


def _to_rgb(image: Image) -> Image:
    from PIL import Image

    # Before version 10, Pillow calls a 16-bit PNG 32-bit.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PNG"):
        # convert() would clip nearly all of it to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise BadInput("The image has 32-bit pixels, whose range is unknown. Send 8 or 16 bits.")
    modes = image.mode, getattr(image.palette, "mode", None)
    if "transparency" in image.info or {"RGBA", "RGBa", "LA", "PA"}.intersection(modes):
        with suppress(ValueError, TypeError):  # The transparent colour may make no sense.
            image = image if image.mode == "RGBA" else image.convert("RGBA")
            white = Image.new("RGB", image.size, "white")
            white.paste(image, mask=image)
            return white
        image.info.pop("transparency", None)
    try:
        return image.convert("RGB")
    except ValueError as error:
        raise BadInput(f"The image's colours cannot be made RGB: {error}") from None


def write_image(value: Any, media_type: str) -> bytes:
    image = value if is_image(value) else _from_pixels(to_numpy(value))
    stream = io.BytesIO()
    if media_type == "image/jpeg" and image.mode not in ("L", "RGB"):
        image = _to_rgb(image)
    image.save(stream, FORMATS[media_type])
    return stream.getvalue()


def _from_pixels(pixels: Any) -> Image:
    """One image, with channels first or last, as uint8 or as floats from 0 to 1."""
    from PIL import Image

    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 3 and len(pixels) in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in (3, 4)):
        raise ValueError(f"an array of shape {pixels.shape} is not one image")
    if pixels.dtype.kind in "fb":
        # A generator overshoots a little. Values on another scale would clip to a blank image.
        if pixels.min() < -0.5 or pixels.max() > 1.5:
            raise ValueError("its floats are not from 0 to 1")
        pixels = np.rint(pixels.clip(0, 1) * 255.0)
    elif pixels.min() < 0 or pixels.max() > 255:
        raise ValueError("its whole numbers are not all from 0 to 255")
    return Image.fromarray(pixels.astype(np.uint8))
