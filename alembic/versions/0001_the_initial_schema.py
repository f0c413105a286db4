"""The initial schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "devices",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("toolchain", sa.Text(), nullable=False),
        sa.Column("spec", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("offered_at", sa.Double(), nullable=True),
        sa.Column("seen_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("pk"),
        sa.UniqueConstraint("id", "toolchain"),
    )
    op.create_table(
        "idempotency_keys",
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("owner", "key"),
    )
    op.create_table(
        "tokens",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("quota", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("revoked_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("pk"),
        sa.UniqueConstraint("digest"),
        sa.UniqueConstraint("id"),
    )
    op.create_table(
        "workloads",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("op", sa.Text(), nullable=False),
        sa.Column("dtype", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("pk"),
        sa.UniqueConstraint("key"),
    )
    op.create_table(
        "models",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("device_pk", KEY, nullable=False),
        sa.Column("token_pk", KEY, nullable=True),
        sa.Column("max_trials", sa.Integer(), nullable=False),
        sa.Column("max_seconds", sa.Double(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["device_pk"], ["devices.pk"]),
        sa.ForeignKeyConstraint(["token_pk"], ["tokens.pk"]),
        sa.PrimaryKeyConstraint("pk"),
        sa.UniqueConstraint("id"),
    )
    op.create_table(
        "outside_records",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("workload_pk", KEY, nullable=False),
        sa.Column("tuner", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("latency_us", sa.Double(), nullable=False),
        sa.Column("configs", sa.JSON(none_as_null=True), nullable=False),
        sa.ForeignKeyConstraint(["workload_pk"], ["workloads.pk"]),
        sa.PrimaryKeyConstraint("pk"),
        sa.UniqueConstraint("workload_pk", "tuner", "device"),
    )
    op.create_table(
        "schedules",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("workload_pk", KEY, nullable=False),
        sa.Column("device_pk", KEY, nullable=False),
        sa.Column("job_id", sa.Text(), nullable=True),
        sa.Column("config", sa.Text(), nullable=False),
        sa.Column("family_version", sa.Integer(), nullable=False),
        sa.Column("latency_us", sa.Double(), nullable=False),
        sa.Column("workspace_bytes", sa.BigInteger(), nullable=False),
        sa.Column("packed_bytes", sa.BigInteger(), nullable=False),
        sa.Column("standing", sa.Text(), nullable=False),
        sa.Column("imported", sa.Boolean(), nullable=False),
        sa.Column("rebuild_error", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["device_pk"], ["devices.pk"]),
        sa.ForeignKeyConstraint(["workload_pk"], ["workloads.pk"]),
        sa.PrimaryKeyConstraint("pk"),
        sa.UniqueConstraint("id"),
    )
    with op.batch_alter_table("schedules", schema=None) as batch_op:
        batch_op.create_index(
            "ix_schedules_current",
            ["workload_pk", "device_pk"],
            unique=True,
            sqlite_where=sa.text("standing = 'current'"),
            postgresql_where=sa.text("standing = 'current'"),
        )
        batch_op.create_index(
            batch_op.f("ix_schedules_workload_pk_device_pk"), ["workload_pk", "device_pk"], unique=False
        )

    op.create_table(
        "workers",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("device_pk", KEY, nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("ordinal", sa.Integer(), nullable=False),
        sa.Column("pid", sa.Integer(), nullable=True),
        sa.Column("slots", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("heartbeat_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("busy_s", sa.Double(), nullable=False),
        sa.Column("busy_share", sa.Double(), nullable=False),
        sa.Column("exit", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["device_pk"], ["devices.pk"]),
        sa.PrimaryKeyConstraint("pk"),
        sa.UniqueConstraint("id"),
    )
    with op.batch_alter_table("workers", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_workers_expires_at"), ["expires_at"], unique=False)

    op.create_table(
        "jobs",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("workload_pk", KEY, nullable=False),
        sa.Column("device_pk", KEY, nullable=False),
        sa.Column("token_pk", KEY, nullable=True),
        sa.Column("strategy", sa.Text(), nullable=False),
        sa.Column("history", sa.Boolean(), nullable=False),
        sa.Column("max_trials", sa.Integer(), nullable=False),
        sa.Column("max_seconds", sa.Double(), nullable=False),
        sa.Column("seed", sa.BigInteger(), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("imported", sa.Boolean(), nullable=False),
        sa.Column("open_key", sa.Text(), nullable=True),
        sa.Column("repeat_of", sa.Text(), nullable=True),
        sa.Column("control_id", sa.Text(), nullable=True),
        sa.Column("held", sa.Boolean(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("cancelling", sa.Boolean(), nullable=False),
        sa.Column("worker_id", sa.Text(), nullable=True),
        sa.Column("lease", sa.Text(), nullable=True),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("losses", sa.Integer(), nullable=False),
        sa.Column("trials", sa.Integer(), nullable=False),
        sa.Column("seeded", sa.Boolean(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("fastest_us", sa.Double(), nullable=True),
        sa.Column("schedule_pk", KEY, nullable=True),
        sa.Column("stop_reason", sa.Text(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("phases_s", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("curve", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=True),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["device_pk"], ["devices.pk"]),
        sa.ForeignKeyConstraint(["schedule_pk"], ["schedules.pk"]),
        sa.ForeignKeyConstraint(["token_pk"], ["tokens.pk"]),
        sa.ForeignKeyConstraint(["workload_pk"], ["workloads.pk"]),
        sa.PrimaryKeyConstraint("pk"),
        sa.UniqueConstraint("id"),
        sa.UniqueConstraint("open_key"),
    )
    with op.batch_alter_table("jobs", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_jobs_status_pk"), ["status", "pk"], unique=False)
        batch_op.create_index(batch_op.f("ix_jobs_workload_pk_device_pk"), ["workload_pk", "device_pk"], unique=False)

    op.create_table(
        "libraries",
        sa.Column("schedule_pk", KEY, autoincrement=False, nullable=False),
        sa.Column("source", sa.LargeBinary(), nullable=False),
        sa.Column("library", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["schedule_pk"], ["schedules.pk"]),
        sa.PrimaryKeyConstraint("schedule_pk"),
    )
    op.create_table(
        "layers",
        sa.Column("model_pk", KEY, nullable=False),
        sa.Column("position", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("workload_pk", KEY, nullable=False),
        sa.Column("count", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["model_pk"], ["models.pk"]),
        sa.ForeignKeyConstraint(["workload_pk"], ["workloads.pk"]),
        sa.PrimaryKeyConstraint("model_pk", "position"),
    )
    op.create_table(
        "model_jobs",
        sa.Column("job_pk", KEY, autoincrement=False, nullable=False),
        sa.Column("model_pk", KEY, nullable=False),
        sa.ForeignKeyConstraint(["job_pk"], ["jobs.pk"]),
        sa.ForeignKeyConstraint(["model_pk"], ["models.pk"]),
        sa.PrimaryKeyConstraint("job_pk"),
    )
    op.create_index("ix_model_jobs_model_pk", "model_jobs", ["model_pk"])
    op.create_index("ix_models_digest", "models", ["digest"])

    op.create_table(
        "savings",
        sa.Column("job_pk", KEY, autoincrement=False, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("saved_s", sa.Double(), nullable=True),
        sa.Column("with_history_s", sa.Double(), nullable=True),
        sa.Column("without_history_s", sa.Double(), nullable=True),
        sa.Column("target_us", sa.Double(), nullable=True),
        sa.Column("missed_by", sa.Text(), nullable=True),
        sa.Column("basis", sa.JSON(none_as_null=True), nullable=False),
        sa.ForeignKeyConstraint(["job_pk"], ["jobs.pk"]),
        sa.PrimaryKeyConstraint("job_pk"),
    )
    op.create_table(
        "seeds",
        sa.Column("job_pk", KEY, nullable=False),
        sa.Column("position", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("workload", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("distance", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["job_pk"], ["jobs.pk"]),
        sa.PrimaryKeyConstraint("job_pk", "position"),
    )
    op.create_table(
        "trials",
        sa.Column("job_pk", KEY, nullable=False),
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("config", sa.Text(), nullable=False),
        sa.Column("family_version", sa.Integer(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("latency_us", sa.Double(), nullable=True),
        sa.Column("elapsed_s", sa.Double(), nullable=False),
        sa.Column("compile_s", sa.Double(), nullable=False),
        sa.Column("measure_s", sa.Double(), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("disturbed", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["job_pk"], ["jobs.pk"]),
        sa.PrimaryKeyConstraint("job_pk", "number"),
    )
