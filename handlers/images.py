"""An image for a model: as data, since a URL would have the server fetch it."""

import base64
import re
from pathlib import Path
from typing import Any

from core.errors import UsageError
from core.files import read_limited

ABOUT_AN_IMAGE = "What does this show? If it shows a failure, say what went wrong."
LARGEST_MB = 10
SIGNATURES = {
    "png": rb"\x89PNG",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8",
    "webp": rb"RIFF.{4}WEBP",
}


def image_part(path: Path) -> dict[str, Any]:
    """Its kind is told by its content, whatever its name says."""
    data = read_limited(path, LARGEST_MB)
    kind = next((k for k, start in SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)
    if kind is None:
        raise UsageError(f"{path} is not a PNG, JPEG, GIF or WebP image. Send a screenshot of it.")
    url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
