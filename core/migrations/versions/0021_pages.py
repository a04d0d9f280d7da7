"""Which replies are pages, and so wait for no other."""

import sqlalchemy as sa
from alembic import op

revision = "0021"
down_revision = "0020"


def upgrade() -> None:
    op.add_column(
        "postings", sa.Column("is_page", sa.Boolean(), nullable=False, server_default=sa.false())
    )
