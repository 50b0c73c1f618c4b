"""Segment a photograph with SAM 2. Needs `pip install transformers`, but not torchvision.

In: a JPEG or PNG, prompted with a grid of points; or JSON with the image in base64 and prompts:
    {"image": "...", "points": [[x, y], ...]}    one object for each point
    {"image": "...", "grid": 8}                  whatever an 8 by 8 grid of points finds
Out, by Accept: the regions as JSON, or a PNG that shows them.

To click on one image many times, keep it in a session, so that it is encoded only once:
    {"image": "...", "session": "open"}          gives no regions, unless it has prompts too
    {"points": [[x, y], ...]}                    with the session's id
    {"session": "close"}                         likewise
A plain JPEG or PNG opens one with the custom attribute `session=open`.

The weights come from the model folder if it has a config.json, and otherwise from the hub.
"""

import base64
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional
from transformers import Sam2Model

from stoker_handler import BadInput, Context, choose_type

CHECKPOINT = "facebook/sam2.1-hiera-tiny"
SIDE = 1024  # The model sees every image at this size.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
GRID, MAX_GRID = 4, 32
POINTS_AT_ONCE = 16  # Bounds the decoder's memory.
LEAST_SCORE, MOST_OVERLAP = 0.7, 0.7
MAX_PIXELS = 50_000_000
USAGE = 'Send {"image": <base64>}, with "points" or "grid" if you wish, or "points" in a session.'


@dataclass
class Photo:
    """What a session keeps."""

    file: bytes  # Far smaller than its pixels, which only a PNG reply needs.
    width: int
    height: int
    embeddings: Any = None


@dataclass
class Prompt:
    photo: Photo
    image: Image.Image | None  # If it has still to be encoded.
    points: torch.Tensor  # Each x and y, from 0 to 1.
    is_grid: bool


@dataclass
class Region:
    point: list[float]
    score: float
    logits: torch.Tensor  # At the model's own resolution: full-size masks are made one at a time.

    def mask(self, photo: Photo) -> np.ndarray:
        size = (photo.height, photo.width)
        logits = functional.interpolate(self.logits[None, None], size, mode="bilinear")
        return (logits[0, 0] > 0).numpy()


def preload_fn(model_dir: str) -> Any:
    """Runs before the fork, so that a new worker has only to move the weights to its GPU."""
    has_weights = Path(model_dir, "config.json").exists()
    return Sam2Model.from_pretrained(model_dir if has_weights else CHECKPOINT)


def model_fn(model_dir: str, context: Context) -> Any:
    return context.preloaded.to(context.device).eval()


def input_fn(body: bytes | str, content_type: str | None, context: Context) -> Prompt:
    is_json = isinstance(body, str) or "json" in (content_type or "").lower()
    fields = json.loads(body) if is_json else {}
    if not isinstance(fields, dict) or fields.get("session") not in (None, "open", "close"):
        raise BadInput(USAGE)
    attributes = re.split(r"[;,\s]+", context.custom_attributes or "")
    opens = fields.get("session") == "open" or "session=open" in attributes
    if isinstance(fields.get("image"), str) or not is_json:
        file = base64.b64decode(fields["image"]) if is_json else bytes(body)  # type: ignore[arg-type]
        image = read_image(file)
        photo = Photo(file, image.width, image.height)
        if opens:
            context.open_session()["photo"] = photo
    elif context.session:
        photo, image = context.session["photo"], None
    else:
        raise BadInput(USAGE)
    if fields.get("session") == "close":
        context.close_session()

    if "points" in fields:
        return Prompt(photo, image, read_points(fields["points"], photo), is_grid=False)
    if "grid" not in fields and (opens or "session" in fields):
        return Prompt(photo, image, torch.empty(0, 2), is_grid=False)
    grid = fields.get("grid", GRID)
    if not isinstance(grid, int) or not 1 <= grid <= MAX_GRID:
        raise BadInput(f'"grid" must be 1 to {MAX_GRID}.')
    steps = (torch.arange(grid) + 0.5) / grid
    return Prompt(photo, image, torch.cartesian_prod(steps, steps), is_grid=True)


def read_image(body: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(body), formats=["JPEG", "PNG"])
        if image.width * image.height > MAX_PIXELS:
            raise BadInput(f"The image has more than {MAX_PIXELS:,} pixels.")
        upright = ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadInput("The image is not a whole JPEG or PNG of a usable size.") from error
    if upright.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white.
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return upright.convert("RGB")


def read_points(points: Any, photo: Photo) -> torch.Tensor:
    advice = f'"points" must be 1 to {MAX_GRID**2} pairs [x, y] inside the image.'
    try:
        pixels = torch.tensor(points, dtype=torch.float32)
    except (TypeError, ValueError, OverflowError):
        raise BadInput(advice) from None
    if pixels.ndim != 2 or pixels.shape[1] != 2 or len(pixels) > MAX_GRID**2:
        raise BadInput(advice)
    scaled = pixels / torch.tensor((photo.width, photo.height))
    if not ((scaled >= 0) & (scaled <= 1)).all():
        raise BadInput(advice)
    return scaled


@torch.inference_mode()
def predict_fn(prompt: Prompt, model: Any) -> tuple[Photo, list[Region]]:
    photo = prompt.photo
    if prompt.image:
        photo.embeddings = embed(prompt.image, model)
    regions = []
    for start in range(0, len(prompt.points), POINTS_AT_ONCE):
        points = prompt.points[start : start + POINTS_AT_ONCE]
        output = model(
            image_embeddings=photo.embeddings,
            input_points=(points * SIDE)[None, :, None].to(model.device),
            input_labels=torch.ones(1, len(points), 1, dtype=torch.long, device=model.device),
            multimask_output=True,
        )
        for point, scores, masks in zip(
            points, output.iou_scores[0], output.pred_masks[0], strict=True
        ):
            logits = masks[scores.argmax()].to("cpu", torch.float32, copy=True)
            regions.append(Region(point.tolist(), float(scores.max()), logits))
    return photo, distinct(regions) if prompt.is_grid else regions


def embed(image: Image.Image, model: Any) -> Any:
    # This is all that Sam2Processor would do, and it needs torchvision.
    square = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    pixels = (torch.from_numpy(np.array(square)) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
    return model.get_image_embeddings(pixels.permute(2, 0, 1)[None].to(model.device))


def distinct(regions: list[Region]) -> list[Region]:
    """Many points of a grid land on one object. Keep the best mask of each."""
    kept: list[tuple[Region, torch.Tensor]] = []
    for region in sorted(regions, key=lambda region: -region.score):
        mask = region.logits > 0
        overlaps = ((mask & other).sum() / (mask | other).sum() for _, other in kept)
        if region.score >= LEAST_SCORE and mask.any() and max(overlaps, default=0) < MOST_OVERLAP:
            kept.append((region, mask))
    return [region for region, _ in kept]


def output_fn(result: tuple[Photo, list[Region]], accept: str) -> tuple[Any, str]:
    photo, regions = result
    media_type = choose_type(accept, ["application/json", "image/png"])
    if media_type == "image/png":
        return draw(photo, regions), media_type
    described = [describe(photo, region) for region in regions]
    return {"width": photo.width, "height": photo.height, "regions": described}, media_type


def describe(photo: Photo, region: Region) -> dict[str, Any]:
    mask = region.mask(photo)
    return {
        "point": [round(region.point[0] * photo.width), round(region.point[1] * photo.height)],
        "score": round(region.score, 3),
        "area": int(mask.sum()),
        "box": Image.fromarray(mask).getbbox(),
    }


def draw(photo: Photo, regions: list[Region]) -> bytes:
    image = read_image(photo.file)
    tinted = image.copy()
    largest_first = sorted(regions, key=lambda region: -int((region.logits > 0).sum()))
    for index, region in enumerate(largest_first):
        tinted.paste(
            f"hsv({index * 137 % 360},100%,100%)", mask=Image.fromarray(region.mask(photo))
        )
    png = io.BytesIO()
    Image.blend(image, tinted, 0.5).save(png, "PNG", compress_level=1)
    return png.getvalue()
