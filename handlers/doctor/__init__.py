"""Checks an installation, and names the fix for each fault. A check is skipped after one that it
depends on has failed.
"""

import asyncio

from sqlalchemy import update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from core.errors import BadSettings, Problem
from core.operations.heartbeats import bot_is_live
from core.origin import Origin
from core.runtime import Core, Installation
from core.settings import Settings, load_settings
from core.slack.client import Slack
from deploy.fleet import Fleet
from deploy.google import Google
from deploy.lifecycle.installation import others_claim
from deploy.observer import Observation, Observer
from deploy.planning.prices import source_in_words
from deploy.spec import State
from deploy.tunnel import uses_tunnel
from handlers.doctor import project, roles
from handlers.doctor.advice import second_model
from handlers.doctor.alert import send_test_alert
from handlers.doctor.gateway import check_gateway
from handlers.doctor.network import Network, dns_zone
from handlers.doctor.pager import send_test_page
from handlers.doctor.report import CheckResult, Report, failed, found_by, ok, skipped, warning
from handlers.doctor.slack import check_slack
from handlers.doctor.slack_trial import try_slack

PROJECT_CHECKS = {
    "APIs": project.apis,
    "Permissions": roles.own,
    "Server identity": roles.server_identity,
    "Servers' roles": roles.of_servers,
    "Function's roles": roles.of_function,
    "Gateway's roles": roles.of_gateway,
    "Quota": project.quota,
    "DNS zone": dns_zone,
    "Weights bucket": project.bucket,
    "Hugging Face token": project.token,
    "Log sink": project.sink,
}
NO_DATABASE = skipped("the database check failed")


async def examine(fleet: Fleet, origin: Origin, prefix: str, alert: bool, pager: bool) -> Report:
    core = fleet.core
    database, slack, cloud = await asyncio.gather(
        found_by(_database(core)), check_slack(core.slack, core.settings), _cloud(fleet.google)
    )
    findings = {"Settings": _settings(core.settings), "Database": database, **slack, **cloud}
    if database.outcome == "failed":
        return Report.of(findings | {"Backends": NO_DATABASE})
    findings["Bot"] = await found_by(_bot(core))
    findings |= await try_slack(core, origin, slack)
    if cloud["Google Cloud"].outcome == "ok":
        findings["Installation"] = await found_by(_installation(fleet))
        findings["Prices"] = await found_by(_prices(fleet))
    findings |= await _backends(fleet, prefix)
    findings |= await check_gateway(fleet, prefix)
    findings["Advice"] = await found_by(second_model(fleet, prefix))
    if alert:
        findings["Test alert"] = await found_by(send_test_alert(fleet))
    if pager:
        findings["PagerDuty"] = await found_by(send_test_page(core.settings))
    elif core.settings.env.pagerduty_routing_key:
        findings["PagerDuty"] = skipped(f"it may wake on-call; {prefix} doctor --pager tries it")
    return Report.of(findings)


async def examine_unopened(problem: Problem) -> Report:
    """For when the settings or the database kept `examine` from running at all."""
    if isinstance(problem, BadSettings):
        fix = "Correct it, and run doctor again. docs/settings.md lists every setting."
        rest = dict.fromkeys(("Database", "Slack", "Google Cloud"), skipped("a setting is bad"))
        return Report.of({"Settings": failed(problem.message, fix), **rest})
    settings = load_settings()
    token = settings.env.slack_bot_token
    slack = Slack(token.get_secret_value(), settings.env.slack_api_url) if token else None
    try:
        chat, cloud = await asyncio.gather(
            check_slack(slack, settings), _cloud(Google(settings, ""))
        )
    finally:
        if slack:
            await slack.close()
    database = failed(
        problem.message,
        "Correct DATABASE_URL, or start the database. "
        "A laptop reaches Cloud SQL by cloud-sql-proxy.",
    )
    own = {"Settings": _settings(settings), "Database": database}
    return Report.of({**own, **chat, **cloud, "Backends": NO_DATABASE})


def _settings(settings: Settings) -> CheckResult:
    given = {source for key, source in settings.sources.items() if not key.startswith("env.")}
    if not given:
        fix = "Write one, or name yours in GEMMA_OPS_CONFIG:"
        return failed("There is no config, so nothing is set up yet.", fix, "gemma-ops init")
    files = {source for source in given if not source.isupper()}
    return ok(f"from {files.pop()}" if files else "from the environment alone")


async def _database(core: Core) -> CheckResult:
    def write(session: Session) -> None:
        session.execute(update(Installation).values(id=Installation.id))

    try:
        await core.database.write(write)
    except DBAPIError as error:
        reason = str(error.orig).partition("\n")[0]
        fix = "Start it, or give the user in DATABASE_URL the right to write."
        return failed(f"It takes no writes: {reason}", fix)
    url = core.database.url
    is_file = url.get_backend_name() == "sqlite"
    return ok(f"SQLite, in {url.database}" if is_file else f"PostgreSQL, {url.database}")


async def _prices(fleet: Fleet) -> CheckResult:
    try:
        await fleet.prices.read()
    except Problem as problem:
        return warning(f"They are from {source_in_words(fleet.core.settings)}.", problem.message)
    return ok("from the Cloud Billing Catalog")


async def _bot(core: Core) -> CheckResult:
    if await core.database.read(lambda s: bot_is_live(s, core.settings.timing.takeover)):
        return ok("running")
    if core.slack is None:
        return skipped("SLACK_BOT_TOKEN is not set")
    return warning(
        "None is running on this database, so /gemma gets no answer and no lease ends.",
        "Start it with gemma-ops serve. If it runs elsewhere, set DATABASE_URL to its database.",
    )


async def _installation(fleet: Fleet) -> CheckResult:
    if claim := await others_claim(fleet):
        return failed(claim.evidence, claim.advice)
    return ok(f"{fleet.core.installation}, the only one in the project")


async def _cloud(google: Google) -> dict[str, CheckResult]:
    unset = skipped("GOOGLE_CLOUD_PROJECT is not set")
    if google.configured:
        access = await found_by(project.credentials(google))
    elif google.settings.cloud.service_account:
        fix = "Set GOOGLE_CLOUD_PROJECT to its id, in each new shell."
        access = failed("The config is for a project, but none is named.", fix)
    else:
        access = unset
    if access.outcome != "ok":
        rest = skipped("there are no credentials") if google.configured else unset
        names = [*PROJECT_CHECKS, "Network", "NAT", "Firewall"]
        return {"Google Cloud": access, **dict.fromkeys(names, rest)}
    checks = asyncio.gather(*(found_by(check(google)) for check in PROJECT_CHECKS.values()))
    findings, network = await asyncio.gather(checks, Network(google).check())
    return {"Google Cloud": access, **dict(zip(PROJECT_CHECKS, findings, strict=True)), **network}


async def _backends(fleet: Fleet, prefix: str) -> dict[str, CheckResult]:
    """Wakes no Cloud Run service."""
    seen = await Observer(fleet).look(await fleet.core.database.read(fleet.all))
    findings = {f"Backend {each.backend.name}": _backend(each, fleet, prefix) for each in seen}
    return findings or {"Backends": skipped("there are none yet")}


def _backend(seen: Observation, fleet: Fleet, prefix: str) -> CheckResult:
    backend = seen.backend
    if seen.state is State.READY and seen.is_current:
        return ok("deployed; not called, as that wakes it" if seen.detail else "ready")
    if not (seen.is_current or seen.endpoint):
        return warning(seen.detail, "Run doctor again when Google answers.")
    if seen.is_late:
        return warning(seen.detail, "Test it:", f"{prefix} check {backend.name}")
    if seen.server.operation_id or seen.state.shown not in (State.UNHEALTHY, State.FAILED):
        return skipped(
            "an operation is running" if seen.server.operation_id else f"it is {seen.state}"
        )
    if backend.name in fleet.core.settings.backends:
        return failed(seen.detail, f"Start that server, or correct [backends.{backend.name}].")
    fix, settings = "Find the cause:", fleet.core.settings
    has_a_way = (
        backend.platform.refusal("tunnel") or settings.env.k_service or uses_tunnel(settings)
    )
    if seen.state is State.UNHEALTHY and not has_a_way:
        fix = "From outside its network, set [cloud] tunnel = true. Otherwise find the cause:"
    return failed(seen.detail or f"It is {seen.state}.", fix, f"{prefix} diagnose {backend.name}")
