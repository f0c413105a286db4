"""Record pins, wanted workloads, and what pruning has dropped."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("schedules", sa.Column("pinned", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("schedules", sa.Column("pruning", sa.Text))
    pinned = sa.text("pinned")
    place = ["workload_pk", "device_pk"]
    op.create_index(
        "ix_schedules_pinned", "schedules", place, unique=True, sqlite_where=pinned, postgresql_where=pinned
    )
    op.create_index("ix_schedules_pruning", "schedules", ["pruning"])
    op.create_index("ix_idempotency_keys_job_id", "idempotency_keys", ["job_id"])
    op.create_table(
        "wanted",
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("op", sa.Text, nullable=False),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("lookups", sa.BigInteger, nullable=False),
        sa.Column("last_lookup_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("digest", name="pk_wanted"),
    )
    op.create_table(
        "pruned_jobs",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("workload_pk", _Key, nullable=False),
        sa.Column("device_pk", _Key, nullable=False),
        sa.Column("strategy", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("trials", sa.Integer, nullable=False),
        sa.Column("seeded", sa.Boolean, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("finished_at", sa.Double, nullable=False),
        sa.Column("kind", sa.Text),
        sa.Column("saved_s", sa.Double),
        sa.Column("with_history_s", sa.Double),
        sa.Column("without_history_s", sa.Double),
        sa.PrimaryKeyConstraint("id", name="pk_pruned_jobs"),
        sa.ForeignKeyConstraint(["workload_pk"], ["workloads.pk"], name="fk_pruned_jobs_workload_pk"),
        sa.ForeignKeyConstraint(["device_pk"], ["devices.pk"], name="fk_pruned_jobs_device_pk"),
    )
