from typing import Annotated

from pydantic import Field
from sqlalchemy.orm import Session

from core.operations.started import Started
from core.results import Result
from core.units import ObjectiveChoice
from deploy import objectives
from deploy.fleet import Fleet, named
from deploy.gateway.service import Gateways
from deploy.lifecycle.service import Lifecycle
from deploy.planning.menu import preset_menu
from deploy.planning.plan import make_plan
from deploy.planning.presets import PRESETS
from deploy.planning.request import DeployRequest
from handlers.call import Call
from handlers.declaration import Form, Lowered, Role, command
from handlers.guidance.deploying import preview_deploy


class DeployArgs(DeployRequest):
    preset: Annotated[Lowered | None, Form.POSITIONAL] = Field(
        None, description=f"{', '.join(PRESETS)}. Without one, lists them"
    )
    objective: ObjectiveChoice | None = Field(
        None, description="For p95 TTFT, such as 2s, or off. Default: by its benchmark, or 5s"
    )


@command(
    "deploy",
    uses=lambda s: (s.lifecycle, s.gateways, s.fleet),
    role=Role.OPERATOR,
    changes=True,
    examples=[
        "deploy l4",
        "deploy v5e --name chat --lease 2h",
        "deploy l4 --model 12b-qat --max-model-len 16k --production",
    ],
    preview=preview_deploy,
)
async def deploy(
    args: DeployArgs, call: Call, lifecycle: Lifecycle, gateways: Gateways, fleet: Fleet
) -> Result:
    """Create a backend, searching the zones for capacity."""
    settings, preset = fleet.core.settings, args.preset
    # Bad input is refused before Google is asked anything.
    if preset is None or not make_plan(preset, args, settings).obstacle:
        await fleet.prices.before_quoting(call.origin)
    if preset is None:
        return preset_menu(settings, args, call.arguments)

    def begin(session: Session) -> Started:
        started = lifecycle.begin_deploy(session, preset, args, call.origin)
        if args.objective and (backend := named(session, started.backend)):
            objectives.choose(session, backend, args.objective)
        gateways.follow_backends(session)  # So that it has the name before the server is up.
        return started

    return await call.commit(begin)
