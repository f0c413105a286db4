"""Let a lookup find the ranges that may cover a workload."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("workloads", sa.Column("outline", sa.Text))
    op.create_index("ix_workloads_outline", "workloads", ["outline"])
