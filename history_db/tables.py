"""The schema. `pk` is local to one store; `id` is public, and unique across stores. Times are Unix seconds."""

from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)

# SQLite numbers rows by itself only for a key that is declared INTEGER.
_Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_Json = sa.JSON(none_as_null=True)


def _pk() -> sa.Column[int]:
    return sa.Column("pk", _Key, primary_key=True)


def _link(name: str, table: str, **options: Any) -> sa.Column[int]:
    return sa.Column(name, _Key, sa.ForeignKey(f"{table}.pk"), **{"nullable": False, **options})


def _required(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


workloads = sa.Table(
    "workloads",
    metadata,
    _pk(),
    _required("key", sa.Text, unique=True),
    _required("op", sa.Text),
    _required("dtype", sa.Text),
    _required("label", sa.Text),
    sa.Column("outline", sa.Text, index=True),  # set for a range: a digest that the workloads in it share
)

# There is one row for each device under each toolchain.
devices = sa.Table(
    "devices",
    metadata,
    _pk(),
    _required("id", sa.Text),
    _required("toolchain", sa.Text),
    _required("spec", _Json),
    sa.Column("offered_at", sa.Double),  # null for a device known only from an import
    sa.Column("seen_at", sa.Double),
    sa.UniqueConstraint("id", "toolchain"),
)

workers = sa.Table(
    "workers",
    metadata,
    _pk(),
    _required("id", sa.Text, unique=True),
    _link("device_pk", "devices"),
    _required("host", sa.Text),
    _required("ordinal", sa.Integer),
    sa.Column("pid", sa.Integer),
    _required("slots", sa.Integer),
    _required("state", sa.Text),
    _required("started_at", sa.Double),
    _required("heartbeat_at", sa.Double),
    _required("expires_at", sa.Double, index=True),
    _required("busy_s", sa.Double, default=0.0),
    _required("busy_share", sa.Double, default=0.0),
    sa.Column("exit", sa.Text),
)

tokens = sa.Table(
    "tokens",
    metadata,
    _pk(),
    _required("id", sa.Text, unique=True),
    _required("name", sa.Text),
    _required("digest", sa.Text, unique=True),
    _required("scope", sa.Text),
    _required("quota", sa.Integer),
    _required("created_at", sa.Double),
    sa.Column("revoked_at", sa.Double),
)

jobs = sa.Table(
    "jobs",
    metadata,
    _pk(),
    _required("id", sa.Text, unique=True),
    _link("workload_pk", "workloads"),
    _link("device_pk", "devices"),
    _link("token_pk", "tokens", nullable=True),
    _required("strategy", sa.Text),
    _required("history", sa.Boolean),
    _required("max_trials", sa.Integer),
    _required("max_seconds", sa.Double),
    _required("seed", sa.BigInteger),
    sa.Column("families", sa.JSON),  # the version of each family that it could use; NULL if not recorded
    _required("priority", sa.Integer, default=0),
    _required("imported", sa.Boolean, default=False),
    sa.Column("open_key", sa.Text, unique=True),  # the request's digest, for as long as equal ones may join
    sa.Column("repeat_of", sa.Text),  # the job whose search answered this one
    sa.Column("control_id", sa.Text),  # the control that `compare` asked for
    _required("held", sa.Boolean, default=False),  # a control or a range, until the jobs that it waits for have ended
    _required("status", sa.Text),
    _required("cancelling", sa.Boolean, default=False),
    sa.Column("worker_id", sa.Text),
    sa.Column("lease", sa.Text),  # only the attempt that holds it may write
    _required("attempts", sa.Integer, default=0),
    _required("losses", sa.Integer, default=0),  # attempts whose worker died
    _required("trials", sa.Integer, default=0),
    _required("seeded", sa.Boolean, default=False),
    _required("seconds", sa.Double, default=0.0),
    sa.Column("fastest_us", sa.Double),
    _link("schedule_pk", "schedules", nullable=True),
    sa.Column("stop_reason", sa.Text),
    sa.Column("error", sa.Text),
    sa.Column("phases_s", _Json),
    sa.Column("curve", _Json),  # [elapsed_s, latency_us] of each trial that was the best so far
    _required("created_at", sa.Double),
    sa.Column("started_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Index(None, "workload_pk", "device_pk"),
    sa.Index(None, "status", "pk"),
)

trials = sa.Table(
    "trials",
    metadata,
    _link("job_pk", "jobs", primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    _required("config", sa.Text),
    _required("family_version", sa.Integer),
    _required("origin", sa.Text),
    _required("status", sa.Text),
    sa.Column("latency_us", sa.Double),
    _required("elapsed_s", sa.Double),
    _required("compile_s", sa.Double),
    _required("measure_s", sa.Double),
    _required("message", sa.Text),
    _required("disturbed", sa.Boolean),
)

# The neighbours that gave a job its seeds. They are named in full, as the starter history's are not in the store.
seeds = sa.Table(
    "seeds",
    metadata,
    _link("job_pk", "jobs", primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    _required("workload", sa.Text),
    _required("device", sa.Text),
    _required("distance", sa.Double),
)

savings = sa.Table(
    "savings",
    metadata,
    _link("job_pk", "jobs", primary_key=True, autoincrement=False),
    _required("kind", sa.Text),
    sa.Column("saved_s", sa.Double),
    sa.Column("with_history_s", sa.Double),
    sa.Column("without_history_s", sa.Double),
    sa.Column("target_us", sa.Double),
    sa.Column("missed_by", sa.Text),
    _required("basis", _Json),  # the ids of the jobs that it is compared with
)

# What the totals need of each job that was pruned, and of its saving. Its id keeps an import from adding it again.
pruned_jobs = sa.Table(
    "pruned_jobs",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _link("workload_pk", "workloads"),
    _link("device_pk", "devices"),
    _required("strategy", sa.Text),
    _required("status", sa.Text),
    _required("trials", sa.Integer),
    _required("seeded", sa.Boolean),
    _required("seconds", sa.Double),
    _required("finished_at", sa.Double),
    sa.Column("kind", sa.Text),
    sa.Column("saved_s", sa.Double),
    sa.Column("with_history_s", sa.Double),
    sa.Column("without_history_s", sa.Double),
)

schedules = sa.Table(
    "schedules",
    metadata,
    _pk(),
    _required("id", sa.Text, unique=True),
    _link("workload_pk", "workloads"),
    _link("device_pk", "devices"),
    sa.Column("job_id", sa.Text),
    _required("config", sa.Text),
    _required("family_version", sa.Integer),
    _required("latency_us", sa.Double),
    _required("workspace_bytes", sa.BigInteger),
    _required("packed_bytes", sa.BigInteger),
    _required("standing", sa.Text),
    _required("imported", sa.Boolean, default=False),
    sa.Column("rebuild_error", sa.Text),
    _required("pinned", sa.Boolean, server_default=sa.false()),  # it is served, whichever one is current
    sa.Column("pruning", sa.Text, index=True),  # "dropped" once its library is pruned; "wanted" once that is asked for
    _required("created_at", sa.Double),
    sa.Index(None, "workload_pk", "device_pk"),
    sa.Index(
        "ix_schedules_current",
        "workload_pk",
        "device_pk",
        unique=True,
        sqlite_where=sa.text("standing = 'current'"),
        postgresql_where=sa.text("standing = 'current'"),
    ),
    sa.Index(
        "ix_schedules_pinned",
        "workload_pk",
        "device_pk",
        unique=True,
        sqlite_where=sa.text("pinned"),
        postgresql_where=sa.text("pinned"),
    ),
)

# Libraries are kept apart so that lists stay quick. An imported schedule has no row here until it is rebuilt.
libraries = sa.Table(
    "libraries",
    metadata,
    _link("schedule_pk", "schedules", primary_key=True, autoincrement=False),
    _required("source", sa.LargeBinary),  # both zlib-compressed
    _required("library", sa.LargeBinary),
    sa.Column("alignment", sa.Integer, nullable=False, server_default="64"),  # what the first release's libraries need
)

idempotency_keys = sa.Table(
    "idempotency_keys",
    metadata,
    sa.Column("owner", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    _required("digest", sa.Text),
    _required("job_id", sa.Text, index=True),
)

# Workloads that were looked up and had no winner. They are named in full, so that they add no row to `workloads`.
wanted = sa.Table(
    "wanted",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),  # of the device's id and the workload's key
    _required("key", sa.Text),
    _required("op", sa.Text),
    _required("device", sa.Text),
    _required("lookups", sa.BigInteger),
    _required("last_lookup_at", sa.Double),
)

# The tokens that share a job or a model. An owner is a token's id, or "" for a caller without a token.
requesters = sa.Table(
    "requesters",
    metadata,
    sa.Column("subject_id", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, primary_key=True),
    sa.Column("withdrawn_at", sa.Double),
)

models = sa.Table(
    "models",
    metadata,
    _pk(),
    _required("id", sa.Text, unique=True),
    _required("name", sa.Text),
    _required("digest", sa.Text, index=True),  # of its workloads and their counts
    _link("device_pk", "devices"),
    _link("token_pk", "tokens", nullable=True),
    _required("max_trials", sa.Integer),
    _required("max_seconds", sa.Double),
    _required("status", sa.Text),
    sa.Column("error", sa.Text),
    _required("created_at", sa.Double),
    sa.Column("finished_at", sa.Double),
)

layers = sa.Table(
    "layers",
    metadata,
    _link("model_pk", "models", primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    _link("workload_pk", "workloads"),
    _required("count", sa.Integer),
)

# A layer can be searched more than once. A job's workload tells which layer it is for.
model_jobs = sa.Table(
    "model_jobs",
    metadata,
    _link("job_pk", "jobs", primary_key=True, autoincrement=False),
    _link("model_pk", "models", index=True),
)

# What another tuner logged: a figure to compare with, and configs to try. These are never served.
outside_records = sa.Table(
    "outside_records",
    metadata,
    _pk(),
    _link("workload_pk", "workloads"),
    _required("tuner", sa.Text),
    _required("device", sa.Text),
    _required("latency_us", sa.Double),
    _required("configs", _Json),
    sa.UniqueConstraint("workload_pk", "tuner", "device"),
)

# Studies hold their callers' own timings, so they share no table with jobs. Many studies have the same knobs.
study_knobs = sa.Table(
    "study_knobs",
    metadata,
    _pk(),
    _required("digest", sa.Text, unique=True),
    _required("knobs", _Json),
)

studies = sa.Table(
    "studies",
    metadata,
    _pk(),
    _required("id", sa.Text, unique=True),
    _required("digest", sa.Text, index=True),  # of its kernel, version, device, shape and knobs
    _required("kernel", sa.Text, index=True),
    _required("version", sa.Text),
    _required("device", sa.Text),
    _required("shape", _Json),
    _link("knobs_pk", "study_knobs"),
    _link("token_pk", "tokens", nullable=True),
    _required("size", sa.Double),  # the number of configs, which can be too large for an integer
    _required("strategy", sa.Text),
    _required("history", sa.Boolean),
    _required("max_trials", sa.Integer),
    _required("seeds", _Json),  # the earlier studies that gave it seeds
    _required("seed_configs", _Json),
    _required("imported", sa.Boolean, default=False),
    _required("revision", sa.Integer, default=0),  # raised by every change, so that a stale decision is not stored
    _required("status", sa.Text),
    sa.Column("stop_reason", sa.Text),
    _required("trials", sa.Integer, default=0),
    sa.Column("seconds", sa.Double),
    sa.Column("best", _Json),
    _required("created_at", sa.Double),
    _required("active_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Index(None, "token_pk", "active_at"),
)

# A config that was offered and not yet told has a row with no number and no status.
study_trials = sa.Table(
    "study_trials",
    metadata,
    _link("study_pk", "studies", primary_key=True),
    sa.Column("digest", sa.Text, primary_key=True),  # of its config
    _required("config", _Json),
    _required("origin", sa.Text),
    sa.Column("offered_at", sa.Double),
    sa.Column("number", sa.Integer),
    sa.Column("status", sa.Text),
    sa.Column("latency_us", sa.Double),
    sa.Column("seconds", sa.Double),
    _required("message", sa.Text, default=""),
)
