"""The client library. docs/sdk.md describes it; the names below are all of its public surface.

It imports only ``core``, ``rpc`` and the protos, and never torch.
"""

from uniorch.core.cluster import Device
from uniorch.core.errors import (
    AuthenticationError,
    InputError,
    LimitError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
    UniOrchError,
)
from uniorch.core.job import Job
from uniorch.core.plan import Plan
from uniorch.core.status import Interruption, JobStatus, LogLine, NodeStatus, Problem, Pruned, QuotaUse, Usage
from uniorch.core.worker_protocol import InferenceReport, Saved, StepReport
from uniorch.sdk.async_client import AsyncClient
from uniorch.sdk.client import Client
from uniorch.sdk.inference import evaluation_job, generation_job

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Client",
    "Device",
    "InferenceReport",
    "InputError",
    "Interruption",
    "Job",
    "JobStatus",
    "LimitError",
    "LogLine",
    "NodeStatus",
    "NotFoundError",
    "PermissionDeniedError",
    "Plan",
    "Problem",
    "Pruned",
    "QuotaUse",
    "Saved",
    "StepReport",
    "UnavailableError",
    "UniOrchError",
    "Usage",
    "evaluation_job",
    "generation_job",
]
