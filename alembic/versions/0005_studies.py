"""Store studies: searches over a user's own knobs, with the user's own timings."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "study_knobs",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("knobs", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("pk", name="pk_study_knobs"),
        sa.UniqueConstraint("digest", name="uq_study_knobs_digest"),
    )
    op.create_table(
        "studies",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("kernel", sa.Text, nullable=False),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("shape", sa.JSON, nullable=False),
        sa.Column("knobs_pk", KEY, nullable=False),
        sa.Column("token_pk", KEY),
        sa.Column("size", sa.Double, nullable=False),
        sa.Column("strategy", sa.Text, nullable=False),
        sa.Column("history", sa.Boolean, nullable=False),
        sa.Column("max_trials", sa.Integer, nullable=False),
        sa.Column("seeds", sa.JSON, nullable=False),
        sa.Column("seed_configs", sa.JSON, nullable=False),
        sa.Column("imported", sa.Boolean, nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("stop_reason", sa.Text),
        sa.Column("trials", sa.Integer, nullable=False),
        sa.Column("seconds", sa.Double),
        sa.Column("best", sa.JSON),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("active_at", sa.Double, nullable=False),
        sa.Column("finished_at", sa.Double),
        sa.PrimaryKeyConstraint("pk", name="pk_studies"),
        sa.UniqueConstraint("id", name="uq_studies_id"),
        sa.ForeignKeyConstraint(["knobs_pk"], ["study_knobs.pk"], name="fk_studies_knobs_pk"),
        sa.ForeignKeyConstraint(["token_pk"], ["tokens.pk"], name="fk_studies_token_pk"),
    )
    op.create_index("ix_studies_digest", "studies", ["digest"])
    op.create_index("ix_studies_kernel", "studies", ["kernel"])
    op.create_index("ix_studies_token_pk_active_at", "studies", ["token_pk", "active_at"])
    op.create_table(
        "study_trials",
        sa.Column("study_pk", KEY, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("config", sa.JSON, nullable=False),
        sa.Column("origin", sa.Text, nullable=False),
        sa.Column("offered_at", sa.Double),
        sa.Column("number", sa.Integer),
        sa.Column("status", sa.Text),
        sa.Column("latency_us", sa.Double),
        sa.Column("seconds", sa.Double),
        sa.Column("message", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("study_pk", "digest", name="pk_study_trials"),
        sa.ForeignKeyConstraint(["study_pk"], ["studies.pk"], name="fk_study_trials_study_pk"),
    )
