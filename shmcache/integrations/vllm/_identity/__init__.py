"""Decides which engines and requests may share KV.

The connector uses one `WorkerIdentity` in each worker and one `SchedulerIdentity`. Only a worker
knows what it has loaded, so the scheduler asks in each step's query and the workers report.
"""

from shmcache.integrations.vllm._identity.messages import (
    IdentityHandshake,
    IdentityQuery,
    IdentityReport,
    Scope,
    Scopes,
)
from shmcache.integrations.vllm._identity.scheduler import SchedulerIdentity
from shmcache.integrations.vllm._identity.worker import WorkerIdentity

__all__ = [
    "IdentityHandshake",
    "IdentityQuery",
    "IdentityReport",
    "SchedulerIdentity",
    "Scope",
    "Scopes",
    "WorkerIdentity",
]
