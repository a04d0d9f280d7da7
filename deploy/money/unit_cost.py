"""What a million tokens really cost: the whole bill, idle hours included, over those served."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

from pydantic import BaseModel
from sqlalchemy.orm import Session

from core.units import token_price
from deploy.backend import Backend
from deploy.money.period import Period
from deploy.money.spend import Amount, Charge, share_after, total
from deploy.tokens import first_counted, tokens_served
from deploy.traffic import Tokens

MILLION = 1_000_000


class UnitCost(BaseModel):
    """Null where no engine's counters were read, or for a price, where nothing was served."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    # Each divides the whole cost.
    usd_per_million_tokens: float | None = None
    usd_per_million_output_tokens: float | None = None

    def tokens_in_words(self) -> str:
        if self.prompt_tokens is None or self.output_tokens is None:
            return "tokens not counted"
        if not (self.prompt_tokens or self.output_tokens):
            return "no tokens"
        return f"{_rounded(self.prompt_tokens)} tokens in, {_rounded(self.output_tokens)} out"

    def in_brief(self) -> str:
        price = self.usd_per_million_output_tokens
        cost = f" · {token_price(price)} per million out" if price else ""
        return self.tokens_in_words() + cost

    def price_in_words(self) -> str:
        both, output = self.usd_per_million_tokens, self.usd_per_million_output_tokens
        if not (both and output):
            return ""
        return f"{token_price(both)} in and out, or {token_price(output)} out"


@dataclass(frozen=True)
class Served:
    tokens: Mapping[tuple[str, date], Tokens]
    counted_from: Mapping[str, date]
    # Of a backend's cost on the day when counting began, the part that came after.
    first_shares: Mapping[tuple[str, date], float]

    @classmethod
    def during(cls, session: Session, period: Period) -> "Served":
        began = first_counted(session)
        return cls(
            tokens_served(session, period.first, period.last),
            {backend_id: at.date() for backend_id, at in began.items()},
            {
                (backend.id, at.date()): share_after(session, backend, at)
                for backend_id, at in began.items()
                if period.start <= at < period.end and (backend := session.get(Backend, backend_id))
            },
        )

    def on(self, charge: Charge) -> Tokens | None:
        """None where they were not counted. Reading a sleeping service's counters would wake it."""
        backend = charge.backend
        is_counted = charge.day >= self.counted_from.get(backend.id, date.max)
        if not (is_counted and isinstance(backend, Backend)):
            return None
        return self.tokens.get(
            (backend.id, charge.day), None if backend.scales_to_zero else Tokens()
        )

    def unit_cost(self, found: Sequence[Charge]) -> UnitCost:
        """Time whose tokens are unknown is left out with its cost. The gateway serves them all."""
        counted = [tokens for charge in found if (tokens := self.on(charge))]
        if not counted:
            return UnitCost()
        served = sum(counted, Tokens())
        known = (c for c in found if self.on(c) or not isinstance(c.backend, Backend))
        cost = total(map(self._while_counted, known))

        def per_million(count: int) -> float | None:
            return None if cost.has_unknown or not count else round(cost.known * MILLION / count, 4)

        return UnitCost(
            prompt_tokens=served.prompt,
            output_tokens=served.output,
            usd_per_million_tokens=per_million(served.prompt + served.output),
            usd_per_million_output_tokens=per_million(served.output),
        )

    def _while_counted(self, charge: Charge) -> Amount:
        share = self.first_shares.get((charge.backend.id, charge.day), 1)
        return replace(charge.amount, known=charge.amount.known * share)


def _rounded(count: int) -> str:
    return f"{count / MILLION:,.1f}M" if count >= MILLION else f"{count:,}"
