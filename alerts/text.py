"""Makes text from a log or a model fit to store, match and quote."""

import re
import unicodedata

from core.redaction import redact
from diagnosis import without_user_text

LONGEST_TEXT = 64_000
# What vLLM puts before each line takes half of a phone's screen.
_PREFIX = re.compile(r"^(\([\w ]+ pid=\d+\) +)?([A-Z]+ \d\d-\d\d [\d:]{8} \[[^\]]*\] ?)?")


def storable(text: str) -> str:
    """Without zero bytes and lone surrogates, which a database refuses."""
    return text.replace("\0", "").encode(errors="replace").decode()


def safe_text(text: str) -> str:
    """Without secrets or callers' words. Of a huge text both ends stay: causes are found there."""
    text = redact("\n".join(map(without_user_text, storable(text).split("\n"))))
    half = LONGEST_TEXT // 2
    return text if len(text) <= LONGEST_TEXT else f"{text[:half]}\n{text[-half:]}"


def bare(line: str) -> str:
    """A line to quote. It is screened again, since an earlier release may have stored it."""
    return _PREFIX.sub("", safe_text(line))


def plain_letters(text: str) -> str:
    """Without the wide letters, invisible characters and odd spacing that get past a pattern."""
    visible = (c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) != "Cf")
    return " ".join("".join(visible).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())


def clipped(text: str, longest: int) -> str:
    """At the end of a sentence or a word, if one is near."""
    if len(text) <= longest:
        return text
    kept = text[: longest - 1]
    end = next((at for mark in (". ", " ") if (at := kept.rfind(mark)) > longest // 2), len(kept))
    return kept[:end] + "…"
