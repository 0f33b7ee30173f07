"""All settings. Flags override environment variables, which override the TOML file."""

import json
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
    TomlConfigSettingsSource,
)

from core.errors import SetupError, describe_validation_error

# The first path segments of the server's routes. A `root_path` that began with one could not be
# distinguished from a route whose prefix the reverse proxy has already removed.
_ROUTE_SEGMENTS = ("v1", "tasks", "console", "metrics", "healthz", "readyz", "openapi.json")


def _normalize_root_path(root_path: str) -> str:
    """Validate `root_path`, and return it as "/prefix", or as "" if it has no segment."""
    segments = [segment for segment in root_path.split("/") if segment]
    if not all(re.fullmatch(r"[\w~-][\w.~-]*", segment, re.ASCII) for segment in segments):
        raise ValueError("must be a URL path of letters, digits and -._~, such as /shotcaller")
    if segments and segments[0] in _ROUTE_SEGMENTS:
        raise ValueError(f"must not start with /{segments[0]}, which is one of the server's routes")
    return "".join(f"/{segment}" for segment in segments)


def _normalize_api_url(url: str) -> str:
    """Validate `url`, strip trailing slashes, and append /v1 if it has no path."""
    if not url:
        return url
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be an HTTP or HTTPS URL such as http://localhost:8000/v1")
    if parts.username or parts.query:
        raise ValueError("must be a URL without credentials or a query; set the key in api_key")
    return url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")


def _validate_webhook_url(url: str) -> str:
    """Return `url` without surrounding whitespace. An error quotes no part of it: it is secret."""
    url = url.strip()
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if url and not is_valid:
        raise ValueError("must be an HTTP or HTTPS URL")
    return url


def _normalize_origin(origin: str) -> str:
    """Return `origin` as a browser sends it: in lower case, without a slash or a default port."""
    origin = origin.strip().lower().removesuffix("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin, re.ASCII):
        raise ValueError('must be "*", or an origin without a path such as https://app.example.com')
    return re.sub(r"^(?:(http://.*):80|(https://.*):443)$", r"\1\2", origin)


def _parse_list(value: object) -> object:
    """Return the items of an environment variable, which is a JSON list or comma-separated."""
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.lstrip().startswith("[") else value.replace(",", " ").split()


def _convert_to_lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


KeyRole = Literal["app", "admin", "metrics"]
Origin = Annotated[str, AfterValidator(_normalize_origin)]
ApiUrl = Annotated[str, AfterValidator(_normalize_api_url)]
ApiKey = Annotated[str, Field(repr=False, pattern=r"^[!-~]*$")]


class SettingsSection(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ServerSettings(SettingsSection):
    host: str = "127.0.0.1"
    port: int = Field(8400, ge=1, le=65535)
    workers: int = Field(1, ge=1)
    max_in_flight_mib: int = Field(128, ge=1)
    root_path: Annotated[str, AfterValidator(_normalize_root_path)] = ""
    cors_origins: Annotated[list[Origin], NoDecode, BeforeValidator(_parse_list)] = []


class LoggingSettings(SettingsSection):
    format: Annotated[Literal["text", "json"], BeforeValidator(_convert_to_lower_case)] = "text"
    level: Annotated[
        Literal["debug", "info", "warning", "error"], BeforeValidator(_convert_to_lower_case)
    ] = "info"


class WebhookSettings(SettingsSection):
    url: Annotated[str, Field(repr=False), AfterValidator(_validate_webhook_url)] = ""


class EndpointSettings(SettingsSection):
    url: ApiUrl = ""
    api_key: ApiKey = ""


class ModelSettings(EndpointSettings):
    model: str = ""


class BackendSettings(ModelSettings):
    vllm_flags: str = ""


class NamedBackendSettings(EndpointSettings):
    url: Annotated[ApiUrl, Field(min_length=1)]
    max_requests: int = Field(0, ge=0)
    concurrency: int = Field(0, ge=0)


class RoleSettings(ModelSettings):
    """The settings of a model that the optimizer prompts: writer, discriminator or judge."""

    may_see_private: bool = False


class NamedKey(SettingsSection):
    key: Annotated[ApiKey, Field(min_length=1, repr=False)]
    role: KeyRole = "app"
    prefix: str = ""

    @model_validator(mode="after")
    def _validate_prefix(self) -> Self:
        if self.role == "metrics" and self.prefix:
            raise ValueError("the role metrics takes no prefix, because metrics cover every task")
        return self


class AuthSettings(SettingsSection):
    admin_key: ApiKey = ""
    app_key: ApiKey = ""
    metrics_key: ApiKey = ""
    keys: dict[str, NamedKey] = {}

    @property
    def keys_by_name(self) -> dict[str, NamedKey]:
        keys_by_role: dict[KeyRole, str] = {
            "admin": self.admin_key,
            "app": self.app_key,
            "metrics": self.metrics_key,
        }
        return {
            f"{role}_key": NamedKey(key=key, role=role) for role, key in keys_by_role.items() if key
        } | self.keys

    @property
    def enabled(self) -> bool:
        return bool(self.keys_by_name)


class OptimizerSettings(SettingsSection):
    interval_seconds: int = Field(30, ge=1)
    min_labels: int = Field(50, ge=2)
    min_new_labels: int = Field(20, ge=1)
    budget_tokens: int = Field(3_000_000, ge=1)
    time_limit_seconds: float = Field(600, gt=0)
    daily_budget_tokens: int = Field(100_000_000, ge=1)
    concurrent_runs: int = Field(4, ge=1, le=16)
    concurrency: int = Field(0, ge=0)
    concurrent_tokens: int = Field(0, ge=0)
    call_timeout_seconds: float = Field(120, gt=0)
    embedding_model: str = "Xenova/all-MiniLM-L6-v2"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SHOTCALLER_", env_nested_delimiter="__")

    database: str = Field("sqlite:///shotcaller.db", repr=False)
    server: ServerSettings = ServerSettings()
    backend: BackendSettings = BackendSettings()
    backends: dict[str, NamedBackendSettings] = {}
    writer: RoleSettings = RoleSettings()
    discriminator: RoleSettings = RoleSettings()
    judge: RoleSettings = RoleSettings()
    scorers: dict[str, Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]] = {}
    auth: AuthSettings = AuthSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    logging: LoggingSettings = LoggingSettings()
    webhook: WebhookSettings = WebhookSettings()

    @property
    def backend_servers(self) -> dict[str, NamedBackendSettings]:
        """Every backend by name. That of the section `backend` is called `backend.url`."""
        if not self.backend.url:
            return self.backends
        default = NamedBackendSettings(url=self.backend.url, api_key=self.backend.api_key)
        return {"backend.url": default} | self.backends

    def is_backend_url(self, url: str) -> bool:
        """Return whether a role with this `url` uses a backend. An empty one does."""
        return url in ("", *(server.url for server in self.backend_servers.values()))


def load_settings(config_path: Path | None, flags: dict[str, Any]) -> Settings:
    class LayeredSettings(Settings):
        @classmethod
        def settings_customise_sources(
            cls,
            settings_cls: type[BaseSettings],
            init_settings: PydanticBaseSettingsSource,
            env_settings: PydanticBaseSettingsSource,
            dotenv_settings: PydanticBaseSettingsSource,
            file_secret_settings: PydanticBaseSettingsSource,
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            return (
                InitSettingsSource(cls, flags),
                env_settings,
                TomlConfigSettingsSource(cls, config_path),
            )

    try:
        # Unlike the local subclass, a plain Settings can be pickled for other processes.
        return Settings.model_construct(**dict(LayeredSettings()))
    except ValidationError as error:
        raise SetupError(f"Bad setting: {describe_validation_error(error, Settings)}") from None
    except (SettingsError, tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"The settings cannot be read: {error}") from None
