"""Record the family versions that a job searched, and the alignment that a library needs."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("families", sa.JSON))
    op.add_column("libraries", sa.Column("alignment", sa.Integer, nullable=False, server_default="64"))
