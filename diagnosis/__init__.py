"""Name the cause of a failure from its log, by rules alone."""

from diagnosis.catalogue import Catalogue, Finding, load_catalogue
from diagnosis.life import Fate
from diagnosis.matching import has_given_up
from diagnosis.prompts import without_user_text
from diagnosis.schema import UNKNOWN, Cause
from diagnosis.steps import Source

__all__ = [
    "UNKNOWN",
    "Catalogue",
    "Cause",
    "Fate",
    "Finding",
    "Source",
    "has_given_up",
    "load_catalogue",
    "without_user_text",
]
