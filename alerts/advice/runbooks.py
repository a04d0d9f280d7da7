"""The team's runbooks: plain Markdown, cut at its headings, and the section that fits a failure."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

from alerts.incidents.experience import RunbookSection
from core.errors import BadSettings
from core.files import decode
from core.redaction import redact
from core.settings import Settings
from diagnosis import UNKNOWN, Finding

# Secret Manager's limit, since that is how a file reaches Cloud Run.
LARGEST_RUNBOOK = 64 * 1024
MOST_RUNBOOKS = 100
SUFFIXES = (".md", ".markdown")
# Such a heading goes on with the topic above it.
_PART_OF_A_TOPIC = re.compile(
    r"(symptoms?|signs|detection|description|meaning|impact|(root )?causes?|diagnosis|fix(es)?|"
    r"steps|mitigation|remediation|resolution|solution|what to do|escalation)\W*",
    re.IGNORECASE,
)
_COMMON_WORDS = (
    "a an and are as at be by can for from has have how if in is it its no not of on or the this "
    "to too was we what when will with you your error errors exception fail failed fails failure "
    "fatal file info last line most recent call traceback warning server service vllm runbook pid "
    "py runtimeerror valueerror oserror"
)
_COMMON = frozenset(_COMMON_WORDS.split())
_MARKDOWN = MarkdownIt("commonmark").disable("inline")
# What each kind of match is worth. A section needs ENOUGH.
BY_CAUSE, BY_LOG, BY_SERVICE, ENOUGH = 6, 4, 3, 3


@dataclass(frozen=True)
class _Topic:
    section: RunbookSection
    # The file's name and the headings above it.
    trail: str
    # Without the subsections that are topics of their own.
    body: str


class Runbooks:
    def __init__(self, files: Sequence[tuple[str, str]] = ()) -> None:
        """Takes each file's name and text."""
        self._topics = [topic for name, text in files for topic in _topics(name, text)]
        self._phrases = [_phrases(f"{t.section.heading}\n{t.body}") for t in self._topics]
        self._spread = Counter(phrase for phrases in self._phrases for phrase in phrases)

    def matching(
        self, finding: Finding, service: str | None, alert: str = ""
    ) -> RunbookSection | None:
        """The best by cause, by words of the log and by service. Of equals, the first."""
        log = "\n".join((alert, *(finding.evidence or finding.excerpt[-10:])))
        logged, words = _phrases(log), set(_words(log))
        # The lines around the error count too, but only where the section quotes them.
        around = " ".join(_words(" ".join(finding.excerpt)))
        best, highest = None, 0.0
        for topic, phrases in zip(self._topics, self._phrases, strict=True):
            shared = sum(1 / self._spread[phrase] for phrase in phrases & logged)
            is_logged = shared >= 0.5 or _names_the_log(topic, words, around)
            score = _by_cause(topic, finding) + (BY_LOG + min(shared, 3) / 4) * is_logged
            score += _by_service(topic, service, is_relevant=score >= ENOUGH) if service else 0
            if score >= ENOUGH and score > highest:
                best, highest = topic.section, score
        return best


def _by_cause(topic: _Topic, finding: Finding) -> float:
    if finding.cause == UNKNOWN:
        return 0
    heading = set(_words(topic.section.heading))
    label, title = (set(_words(name)) - _COMMON for name in (finding.cause, finding.title))
    is_within = len(heading - _COMMON) >= 2 and heading - _COMMON <= label | title
    if is_within or any(name and name <= heading for name in (label, title)):
        return BY_CAUSE
    body = f" {' '.join(_words(topic.body))} "
    is_named = any(f" {' '.join(_words(n))} " in body for n in (finding.cause, finding.title))
    return BY_CAUSE / 2 if is_named else 0


def _names_the_log(topic: _Topic, error: set[str], around: str) -> bool:
    heading = set(_words(topic.section.heading)) - _COMMON
    if heading and len(heading & error) >= max(min(2, len(heading)), len(heading) * 2 / 3):
        return True
    quoted = (_words(quote) for quote in re.findall(r'[`"“]([^`"”\n]{8,200})[`"”]', topic.body))
    return any(len(set(q) - _COMMON) >= 3 and " ".join(q) in around for q in quoted)


def _by_service(topic: _Topic, service: str, is_relevant: bool) -> float:
    """A service's section on some other trouble is no match, and a passing mention is none."""
    name = re.compile(rf"(?<![\w-]){re.escape(service)}(?![\w-])", re.IGNORECASE)
    scope = re.findall(r"(?im)^\W*(?:services?|backends?|applies to)\W*:.*", topic.body)
    if name.search(heading := topic.section.heading):
        return BY_SERVICE + 1 / len(_words(heading) or [""])
    if any(map(name.search, scope)):
        return BY_SERVICE
    if name.search(topic.trail):
        return BY_SERVICE if is_relevant or "\n" not in topic.trail else 0
    return 1 if name.search(topic.body) else 0


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def _phrases(text: str) -> set[str]:
    """What two texts do not share by chance: a name from code, or telling words in a row."""
    names = re.findall(r"\b(?:(?:[A-Z]+[a-z]+){2,}|[A-Z]{2,}(?:_[A-Z\d]+)+|E[A-Z]{7,})\b", text)
    found = {name.lower() for name in names} - _COMMON
    for line in text.splitlines():
        words = [word for word in _words(line) if not word.isdigit()]
        runs = (words[at : at + size] for size in (3, 4) for at in range(len(words) - size + 1))
        found |= {" ".join(run) for run in runs if len(set(run) - _COMMON) >= len(run) - 1 > 1}
    return found


def _topics(file: str, text: str) -> Iterator[_Topic]:
    lines, tokens = text.split("\n"), _MARKDOWN.parse(text)
    # Each heading's depth, words, first line and the line after it. The file is the outermost.
    headings = [(0, Path(file).stem, 0, 0)]
    for token, inline in pairwise(tokens):
        is_heading = token.type == "heading_open" and token.level == 0
        if is_heading and token.map and not _PART_OF_A_TOPIC.fullmatch(inline.content):
            headings.append((int(token.tag[1]), inline.content, token.map[0], token.map[1]))
    above: list[tuple[int, str]] = []
    for index, (depth, heading, _, start) in enumerate(headings):
        later = headings[index + 1 :]
        body_end = later[0][2] if later else len(lines)
        end = next((line for other, _, line, _ in later if other <= depth), len(lines))
        above = [outer for outer in above if outer[0] < depth]
        if whole := "\n".join(lines[start:end]).strip():
            trail = "\n".join(words for _, words in above)
            yield _Topic(
                RunbookSection(file, heading, whole), trail, "\n".join(lines[start:body_end])
            )
        above.append((depth, heading))


def load_runbooks(settings: Settings) -> Runbooks:
    """A bad one stops start-up, rather than being missed in an incident."""
    folder = Path(settings.env.gemma_ops_config).expanduser().parent
    listed = [folder / Path(name).expanduser() for name in settings.alerts.runbooks]
    files = list(dict.fromkeys(file for path in listed for file in _files(path)))
    if len(files) > MOST_RUNBOOKS:
        raise BadSettings(
            f"[alerts] runbooks has {len(files)} files, and the most is {MOST_RUNBOOKS}."
        )
    return Runbooks([(file.name, _read(file)) for file in files])


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.suffix.lower() in SUFFIXES and file.is_file())
    visible = [f for f in found if not any(p.startswith(".") for p in f.relative_to(path).parts)]
    if not visible:
        raise BadSettings(f"The runbook folder {path} holds no .md file.")
    return sorted(visible)


def _read(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(LARGEST_RUNBOOK + 1)
    except OSError as error:
        raise BadSettings(f"Cannot read the runbook {file}: {error.strerror}.") from None
    if len(data) > LARGEST_RUNBOOK:
        raise BadSettings(f"The runbook {file} is larger than 64 KiB. Split it.")
    if "\0" in (text := decode(data)):
        raise BadSettings(f"The runbook {file} is not text. Save it as Markdown.")
    return redact(re.sub(r"\r\n?", "\n", text).replace("\xa0", " "))
