"""Record who has asked for a job or a model that several tokens share."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "requesters",
        sa.Column("subject_id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("withdrawn_at", sa.Double),
        sa.PrimaryKeyConstraint("subject_id", "owner", name="pk_requesters"),
    )
