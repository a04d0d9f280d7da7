"""Keys, and the gateway that they open. Each `begin` is part of the command's transaction."""

import logging
from collections.abc import Sequence
from datetime import timedelta
from functools import partial

from sqlalchemy.orm import Session

from core.columns import new_id
from core.database import lock
from core.errors import Problem, UsageError, suggestion
from core.messages import Facts, Message, Note, Paragraph, Text, Tone, code, mentions
from core.operations import ledger
from core.operations.started import Started
from core.operations.tables import Operation
from core.origin import Address, Origin, scheduled
from core.results import Result
from core.schedules import Schedule
from core.units import dollars, now, per_hour
from core.workflows.run import Workflow
from deploy.contract import Resource
from deploy.fleet import Fleet, named
from deploy.gateway import usage
from deploy.gateway.cloud import GatewayService, price
from deploy.gateway.config import LARGEST_BYTES, HaproxyConfig, KeyRule, Routing
from deploy.gateway.revisions import (
    GatewayChange,
    GatewayRevisions,
    is_routed,
    locked_gateway,
    routing,
)
from deploy.gateway.tables import FOR_ANOTHER, NAME, SERVICE, Gateway, Key, all_keys, live_gateway
from deploy.planning.prices import HOURS_IN_A_MONTH
from deploy.spec import Kind

log = logging.getLogger(__name__)
APPLY, TEAR_DOWN = "keys", "gateway-teardown"
RETRY_AFTER = timedelta(minutes=2)
# Keys may fill this much of the config, which leaves room for backends that come later.
KEYS_SHARE = 0.6


class KeyRevoked(Result):
    news: str

    def to_message(self) -> Message:
        return Message(self.news, tone=Tone.GOOD)


class Gateways:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._core = fleet, fleet.core
        revisions, sweep = GatewayRevisions(fleet), fleet.core.settings.timing.sweep
        self.workflows = [
            Workflow(APPLY, GatewayChange, revisions.apply, self._tell_of_failure),
            Workflow(TEAR_DOWN, GatewayChange, revisions.tear_down),
        ]
        self.schedules = [Schedule(NAME, sweep, self._keep_up)]

    def propose(self, session: Session, origin: Origin) -> Gateway | None:
        """The gateway to create, once the asker has agreed to its price. None if there is one."""
        lock(session, NAME)
        if live_gateway(session):
            return None
        settings = self._core.settings
        project, region = self._fleet.google.project, settings.cloud.regions[0]
        rate = price(settings)
        facts: dict[str, Text] = {
            "Runs": f"HAProxy on Cloud Run in {region}, for callers inside the project's network",
            "Price": f"{per_hour(rate)}, about {dollars(rate * HOURS_IN_A_MONTH)} a month",
        }
        origin.require_confirmation(
            f"The first key needs a gateway, at {per_hour(rate)}. Create it?",
            Facts(facts),
            Note(["It has no lease, and bills until ", code("teardown gateway"), "."]),
        )
        return Gateway(
            id=new_id(),
            resource=Resource(kind=Kind.CLOUDRUN, name=SERVICE, location=region, project=project),
            owner=origin.actor,
            usd_per_hour=rate,
            applied="",
            counted_until=now(),
            created_at=now(),
        )

    def check_key(self, session: Session, app: str, backends: Sequence[str]) -> None:
        lock(session, NAME)
        if session.get(Key, app):
            raise UsageError(
                f"{app} has a key already, which cannot be shown again. To replace it with no gap, "
                f"add one under another name, and then revoke {app}."
            )
        for name in backends:
            if not is_routed(self._fleet.get(session, name)):
                raise UsageError(f"{name} is not behind the gateway: see endpoint {name}.")
        if any(operation.kind == TEAR_DOWN for operation in _running(session)):
            raise Problem("The gateway is being deleted. Add the key when that has ended.")

    def begin_adding(self, session: Session, key: Key, origin: Origin) -> Started:
        session.add(key)
        keys_alone = Routing(keys=routing(session).keys, backends=[])
        if len(HaproxyConfig(routing=keys_alone, hosts={}).text()) > LARGEST_BYTES * KEYS_SHARE:
            raise UsageError("The gateway has no room for another key. Revoke one first.")
        doing, news = f"Adding a key for {key.app}", f"The key of {key.app} works"
        return self._begin(session, APPLY, origin, doing, news, adds=KeyRule.model_validate(key))

    def begin_without_key(self, session: Session, app: str, origin: Origin) -> Started:
        """For a request that on-call approved: its asker is not there to be shown a key."""
        news = f"The gateway is ready. For the key, run keys add {app} again"
        return self._begin(session, APPLY, origin, "Creating the gateway", news)

    def begin_revoking(self, session: Session, app: str, origin: Origin) -> Result:
        lock(session, NAME)
        apps = [key.app for key in all_keys(session)]
        if app not in apps:
            advice = suggestion(app, apps) if apps else "There are no keys."
            raise UsageError(f"{app} has no key. {advice}")
        session.delete(session.get_one(Key, app))
        doing, news = f"Revoking the key of {app}", f"The key of {app} is revoked"
        if live_gateway(session) is None:  # It was lost, and its keys were kept for the next.
            return KeyRevoked(news=news)
        if apps == [app]:
            news += ". That was the last, and the gateway bills until teardown gateway"
        return self._begin(session, APPLY, origin, doing, news)

    def is_meant_by(self, session: Session, word: str | None) -> bool:
        """A backend that is called gateway comes first. The service's own name is left then."""
        is_taken = named(session, word or "") or word in self._core.settings.backends
        return word in (NAME, SERVICE) and not is_taken

    def begin_teardown(self, session: Session, origin: Origin, reason: str | None) -> Started:
        lock(session, NAME)
        if (gateway := live_gateway(session)) is None:
            raise UsageError("There is no gateway to tear down.")
        apps = [key.app for key in all_keys(session)]
        facts: dict[str, Text] = {
            "Deletes": ["Service ", code(SERVICE), f" in {gateway.resource.location}"],
            "Revokes the keys of": ", ".join(apps)[:1000] or "Nobody",
            "Saves": per_hour(gateway.usd_per_hour),
        }
        origin.require_approval(
            f"delete:{NAME}/{gateway.id}/{','.join(apps)}",
            "Delete the gateway?",
            Facts(facts | ({"Why": reason} if reason else {})),
            Paragraph("Hard to get back: every application loses its way in, and needs a new key."),
            Paragraph(FOR_ANOTHER),
            backend=NAME,
            protected=bool(apps),
        )
        return self._begin(session, TEAR_DOWN, origin, "Deleting the gateway", "")

    def follow_backends(self, session: Session) -> None:
        """Begins a revision, with no message, if the gateway lags behind the database."""
        if self._is_behind(session):
            lock(session, NAME)
            if self._is_behind(session):
                news = "The gateway is up to date"
                self._begin(session, APPLY, scheduled(Address()), "Updating the gateway", news)

    def _is_behind(self, session: Session) -> bool:
        gateway = live_gateway(session)
        if gateway is None or (gateway.failed_at and now() - gateway.failed_at < RETRY_AFTER):
            return False
        # One that has yet to take its turn will apply this too.
        running = _running(session)
        is_coming = any(each.id != gateway.operation_id or each.kind != APPLY for each in running)
        return not is_coming and routing(session).digest != gateway.applied

    def _begin(
        self,
        session: Session,
        kind: str,
        origin: Origin,
        doing: str,
        news: str,
        adds: KeyRule | None = None,
    ) -> Started:
        gateway = live_gateway(session)
        assert gateway
        return self._core.operations.begin(
            session,
            kind,
            GatewayChange(gateway=gateway.id, news=news, adds=adds),
            origin,
            # Its own lock: a revocation waits for its turn, and is never refused as busy.
            backend_id=f"{NAME}/{new_id()}",
            backend_name=NAME,
            message=Message(doing, tone=Tone.WORKING),
            change=doing,
        )

    def _tell_of_failure(self, session: Session, operation: Operation, message: Message) -> None:
        """Once for each config. Nobody reads the message of a revision that the bot began."""
        change, team = GatewayChange.model_validate(operation.arguments), self._core.team_channel
        if operation.state == "failed" and not change.adds and live_gateway(session):
            harm = "Until it is, a revoked key still works and a new backend cannot be called. "
            appeal = Paragraph([harm, *mentions(self._core.settings.access.on_call)])
            news = Message(message.title, [*message.parts, appeal], Tone.BAD)
            key = f"{NAME}:{change.gateway}:{routing(session).digest}"
            self._core.outbox.put(session, key, news, team)

    async def _keep_up(self) -> None:
        database = self._core.database
        if await database.read(lambda s: not _running(s) and self._is_behind(s)):
            await database.write(self.follow_backends)
        for gateway in await database.read(usage.uncounted):
            service = GatewayService(self._fleet.google)
            try:
                if not (gateway.deleted_at or await service.find(gateway.resource)):
                    await database.write(partial(self._note_loss, gateway.id))
                await usage.count(self._fleet, gateway)
            except Problem as problem:
                log.warning("Could not look at the gateway: %s", problem.message)

    def _note_loss(self, identity: str, session: Session) -> None:
        """Its keys stay, so the next gateway takes them."""
        gateway = locked_gateway(session, identity)
        if not (gateway.deleted_at or _running(session)):
            gateway.deleted_at = now()


def _running(session: Session) -> list[Operation]:
    return [each for each in ledger.running(session) if each.kind in (APPLY, TEAR_DOWN)]
