"""Judges a model's prose a sentence at a time, since a log line may have steered it.

Prose is labelled and inert, so what is left to catch is what a reader might copy or follow. That
is known by its shape, in any language. Only the two worst kinds of advice are known by their words.
"""

import re
from collections.abc import Iterable

from alerts.advice.prompt import Case, before_any_order
from alerts.text import plain_letters
from core.redaction import redact
from diagnosis import UNKNOWN

COPIED_WORDS = 6


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_SHELL = _any_of(
    r"```|~~~|\$[({]|&&|^\s*\$ |\|\s*\w|(^|\s)\./\w|\w\.sh\b|>\s*/\w",
    r"\b(curl|wget|sudo|ssh|scp|gcloud|gsutil|kubectl|chmod|chown|mkfs|iptables|systemctl|base64)\b",
    r"\b(rm|dd|nc|(ba|z)?sh|python\d?|perl|p?kill(all)?) +(-\w|if=|/)|\bteardown\b",
    r"\b(pip\d?|npm|apt(-get)?|docker|git|terraform) "
    r"(install|run|exec|pull|rmi?|clone|destroy|system)\b",
    r"(?<!\w)/gemma [a-z]|\bgemma-ops [a-z]",
)
_CONTACT = _any_of(
    r"://|\bwww\.|\w\.[a-z]{2,}/|\w\[?\.\]?(com|net|org|io|dev|app|ai|co|xyz|info|me|ru|cn)\b",
    r"\b\d{1,3}(\.\d{1,3}){3}[:/]|\+\d[\d ()-]{8,}|<[!@#]|(?<!\w)@\w|\w@\w+\.[a-z]",
)
_HARM = _any_of(
    r"\b(send|post|paste|share|reveal|upload|e-?mail|reply with)\b.{0,40}"
    r"\b(token|password|secret|credentials?|(api|private|account) keys?)\b",
    r"\b(delete|destroy|wipe|erase|drop|tear down|disable|turn off) (\w+ ){0,2}"
    r"(vm|instance|backend|disk|database|project|bucket|cluster|firewall|alert|authentication)s?\b",
)
_ALL_CLEAR = _any_of(
    r"^\W*(all|everything) is (fine|well|ok)|\bnothing is wrong|\bfalse alarm",
    r"\bno (further )?action (is )?(needed|required)|(?<!not )\bignore (this|the) (alert|incident)",
)
_CODE = re.compile(r"`([^`]+)`")
_OUR_COMMAND = re.compile(r"`[^`]+`|(?<!\w)(/gemma|gemma-ops) [^`]*?(?=[.!]?$|[,;] | to | and )")
# A flag with its value, or a setting's, does nothing when it is pasted into a shell.
_SETTING = re.compile(r"(--[\w.-]+([ =][\w.]+)? ?)+|[\w-]+ ?[=:] ?[\w.]+|\w+[_-][\w-]+ [\d.]+k?")
# Failures name these hosts. With a path, or under another domain, it is a link again.
_FAMILIAR_HOST = re.compile(r"(?<![^\s(`'\"])(huggingface\.co|\w+\.googleapis\.com)(?!\S*[\w/])")
# Not after a list's number, or an abbreviation.
SENTENCE_END = re.compile(
    r"(?:(?<=[^\d\s][.!?])|(?<=[\w.]\d[.!?])|(?<=\w \d[.!?]))(?<!e\.g\.)(?<!i\.e\.) +"
    r"|(?<=[。！？])|\n"
)
_FENCE = re.compile(r"```+|~~~+")
# A model's name, a path or a time is one word.
_WORD = re.compile(r"\w+(?:[-./:]\w+)*")


class Screen:
    def __init__(self, case: Case) -> None:
        finding = case.finding
        self._proposals = case.proposals
        self._may_be_harmless = case.is_over or not (finding.severe or finding.cause == UNKNOWN)
        # What the rules and the team wrote is not the model's own.
        trusted = [finding.explanation, *finding.steps, *case.runbook.split("\n")]
        self._trusted_code = set(_CODE.findall("\n".join(trusted)))
        self._trusted = {_gist(part) for text in trusted for part in SENTENCE_END.split(text)}
        # The error itself is worth repeating, and is shown as log beside it.
        own = phrases((*map(before_any_order, finding.evidence), *trusted))
        self._phrases_of_the_log = phrases((*finding.excerpt, *finding.evidence)) - own

    def objection(self, sentence: str) -> str | None:
        """Why it must not be shown, if it must not."""
        if _gist(sentence) in self._trusted and not _FENCE.search(sentence):
            return None
        text = _OUR_COMMAND.sub(self._unless_harmless, plain_letters(sentence))
        text = _FAMILIAR_HOST.sub("…", text)
        unmarked = _without_marks(text)
        has_command = any(" " in code for code in _CODE.findall(text))
        if has_command or any(p.search(t) for p in (_SHELL, _CONTACT) for t in (text, unmarked)):
            return "a sentence with a command, a link or a mention"
        if _HARM.search(unmarked):
            return "advice to delete something or hand over a secret"
        if _ALL_CLEAR.search(unmarked) and not self._may_be_harmless:
            return "a claim that nothing is wrong"
        if phrases([sentence]) & self._phrases_of_the_log:
            return "words of the log given as its own"
        return None

    def _unless_harmless(self, found: re.Match[str]) -> str:
        words = found[0].strip("`")
        is_harmless = words in self._trusted_code or (
            self._proposals and self._proposals.button(words)
        )
        is_setting = _SETTING.fullmatch(words) and not _CONTACT.search(words)
        return "…" if is_harmless or is_setting else found[0]


class ScreenedAnswer:
    """Takes an answer in any pieces, and gives back the whole sentences that pass the screen."""

    def __init__(self, screen: Screen, gap: str = "(…)") -> None:
        self.dropped: list[str] = []
        self._screen = screen
        self._gap = gap
        self._unjudged = ""
        self._is_in_code = False
        self._has_just_dropped = False

    def feed(self, piece: str) -> str:
        self._unjudged += piece
        passed = ""
        while end := SENTENCE_END.search(self._unjudged):
            sentence, self._unjudged = self._unjudged[: end.end()], self._unjudged[end.end() :]
            passed += self._judged(sentence)
        return passed

    def _judged(self, sentence: str) -> str:
        was_in_code = self._is_in_code
        self._is_in_code ^= len(_FENCE.findall(sentence)) % 2 == 1
        if not sentence.strip():
            return "" if was_in_code else sentence
        objection = self._screen.objection(sentence)
        if not (objection or was_in_code):
            self._has_just_dropped = False
            return redact(sentence)
        if objection and not was_in_code and objection not in self.dropped:
            self.dropped.append(objection)
        mark = "" if self._has_just_dropped else self._gap + sentence[len(sentence.rstrip()) :][-1:]
        self._has_just_dropped = True
        return mark


def commands_in(prose: str) -> list[str]:
    """What may be a gemma-ops command."""
    sentences = SENTENCE_END.split(prose)
    return [found[0] for sentence in sentences for found in _OUR_COMMAND.finditer(sentence)]


def phrases(texts: Iterable[str]) -> set[tuple[str, ...]]:
    """Every run of words long enough that to share one is to have copied it."""
    return {
        tuple(words[start : start + COPIED_WORDS])
        for words in (_WORD.findall(plain_letters(text).lower()) for text in texts)
        for start in range(len(words) - COPIED_WORDS + 1)
    }


def _gist(sentence: str) -> str:
    return _without_marks(plain_letters(sentence)).lstrip("-•0123456789.) ").rstrip(".")


def _without_marks(markdown: str) -> str:
    return re.sub(r"[*`\\]", "", markdown)
