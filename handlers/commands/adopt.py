import re
from typing import Annotated

from pydantic import AfterValidator, Field

from core.results import Result
from deploy.lifecycle.adoption import Adoption, AdoptRequest
from deploy.planning.validation import Location, Name
from handlers.call import Call
from handlers.declaration import Args, Form, Lowered, Role, command


def check_server(word: str) -> str:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", word):
        raise ValueError("give its name in Google Cloud: lower-case letters, digits and dashes")
    return word


class AdoptArgs(Args):
    server: Annotated[Lowered, AfterValidator(check_server), Form.POSITIONAL] = Field(
        description="The name of a VM, a TPU or a Cloud Run service"
    )
    zone: Location | None = Field(None, description="Its zone or region. Default: search")
    name: Name | None = Field(None, description="The backend's name. Default: the server's")
    team: Name | None = Field(None, description="Whose bill it is on, in cost and Google's labels")
    production: bool = Field(False, description="Protect it: changes ask first")


@command(
    "adopt",
    uses=lambda s: (s.adoption,),
    role=Role.OPERATOR,
    changes=True,
    examples=["adopt my-vm", "adopt my-vm --zone us-central1-a --name chat --production"],
)
async def adopt(args: AdoptArgs, call: Call, adoption: Adoption) -> Result:
    """Manage a server that was made by hand. It gets no lease."""
    request = AdoptRequest(
        server=args.server,
        zone=args.zone,
        name=args.name,
        team=args.team,
        protected=args.production,
    )
    return await call.commit(lambda s: adoption.begin(s, request, call.origin))
