"""`recommend` answers for each model alone, since a smaller one is always cheaper."""

from collections.abc import Sequence

from bench.runs import BenchRun
from core.errors import UsageError, suggestion
from core.messages import Message, Note, Paragraph, Part, Tone, bold, plain
from deploy.planning.family import short_name, spelled_out

# Of one model's backends, or ways to pay.
MOST_SHOWN = 8
MOST_MODELS_SHOWN = 6


def model_key(model: str) -> str:
    """A copy in a bucket is the same model."""
    return short_name(model).lower()


def runs_of_model(runs: Sequence[BenchRun], word: str) -> list[BenchRun]:
    """A whole name means that model. `31b` means the quantized ones too."""
    known = dict.fromkeys(model_key(run.model) for run in runs if run.measured)
    typed, spelled = model_key(word), model_key(spelled_out(word))
    names = {typed} & known.keys() or {name for name in known if name.startswith(spelled)}
    if not names:
        advice = suggestion(word, known) if known else "Try bench."
        raise UsageError(f"No run has measured the model {word[:60]}. {advice}")
    return [run for run in runs if model_key(run.model) in names]


def for_each_model(answers: Sequence[tuple[str | None, Message]]) -> Message:
    """One message from each model's own."""
    named = [(short_name(model or ""), advice) for model, advice in answers]
    parts: list[Part] = []
    for name, advice in named[:MOST_MODELS_SHOWN]:
        parts += [Paragraph([bold(name), f": {plain(advice.title)}"]), *advice.parts]
    if rest := [name for name, _ in named[MOST_MODELS_SHOWN:]]:
        parts.append(Note(f"Name one with --model to see the others: {', '.join(rest)}."))
    tone = Tone.GOOD if all(advice.tone is Tone.GOOD for _, advice in named) else Tone.WARNING
    return Message(f"An answer for each of {len(named)} models", parts, tone)
