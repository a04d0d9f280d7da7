from alerts.cards import advice as advice_cards
from alerts.incidents.experience import RunbookSection
from core.errors import Problem
from core.messages import Message
from core.results import Result
from handlers.call import Call
from handlers.commands.verdict import AdviceArgs, find_advice
from handlers.declaration import command


class WholeSection(Result):
    section: RunbookSection

    def to_message(self) -> Message:
        return Message("", advice_cards.runbook(self.section))


@command("runbook", listed=False)
async def runbook(args: AdviceArgs, call: Call) -> WholeSection:
    """Show all of the runbook section that a thread shows the start of."""
    advice = await call.read(lambda session: find_advice(session, args.advice))
    if advice.runbook is None:
        raise Problem("No runbook section matched that failure.")
    return WholeSection(section=advice.runbook)
