"""The job file's keys for Weights & Biases and MLflow. No key or password has a place among them."""

from __future__ import annotations

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, field_validator

from uniorch.core.formats.schema import AnyCase, Listed, Settings

Name = Annotated[str, Field(min_length=1, max_length=128, pattern=r"^[^\x00]*$")]


class Wandb(Settings):
    project: Name | None = None
    entity: Name | None = None
    group: Name | None = None
    tags: Annotated[tuple[Name, ...], Listed, Field(max_length=50)] = ()
    mode: Annotated[Literal["online", "offline"], AnyCase] | None = None


class Mlflow(Settings):
    experiment: Name | None = None
    tracking_uri: Annotated[str, Field(min_length=1, max_length=2048, pattern=r"^[^\x00]*$")] | None = None

    @field_validator("tracking_uri")
    @classmethod
    def _without_credentials(cls, uri: str | None) -> str | None:
        parts = urlsplit(uri or "")
        if "@" in parts.netloc or parts.query:
            raise ValueError(
                "may hold a password or a token, which would be stored with the job; give the bare address, and set "
                "MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and _PASSWORD, where the job runs"
            )
        if uri and not parts.scheme and not uri.startswith("/") and uri != "databricks":
            raise ValueError("should be an address such as https://mlflow.example, or an absolute path")
        return uri


def _switch(value: Any) -> Any:
    """A tracker is asked for by its keys, or by ``true``. Any other value could be a key, so it is not quoted."""
    word = value.strip().lower() if isinstance(value, str) else value
    if word in (True, "true", "yes", "on"):
        return {}
    if word in (False, None, "false", "no", "off"):
        return None
    if not isinstance(value, dict | Settings):
        raise ValueError("should be true, or hold 'key: value' entries")
    return value


Switch = BeforeValidator(_switch)
