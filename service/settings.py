"""The server's settings. Each is a flag, and a PARTITA_* variable."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from partita.basics.field_types import parse_size
from partita.devices.spec import MAX_INSTANCES
from partita.modelgraph.model import MAX_NODES

Bytes = Annotated[int, Field(ge=1), BeforeValidator(parse_size)]


def _shell_words(value: object) -> object:
    """Splits an environment variable into several values, as a shell would."""
    return shlex.split(value) if isinstance(value, str) else value


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65_535)
    """The port; 0 picks a free one."""
    data_dir: Path = Path("partita-data")
    """The folder for models, plans and jobs."""
    allow_anonymous: bool = False
    """Accept requests from other machines, and for any host name, without a token."""
    max_store: Bytes = 50 << 30
    """The size above which the least recently used plans and models are evicted."""
    max_upload: Bytes = 16 << 30
    """The largest request body."""
    max_tensors: Bytes = 256 << 20
    """The largest inference request, before and after decompression."""
    max_nodes: int = Field(MAX_NODES, ge=1)
    """The most nodes in a model."""
    max_instances: int = Field(MAX_INSTANCES, ge=1)
    """The most device instances in a request."""
    max_effort: float = Field(10, gt=0)
    """The highest effort that a request may ask for."""
    workers: int = Field(2, ge=1, le=256)
    """How many processes plan; as many again may do short tasks, such as parsing requests."""
    infer_workers: int = Field(2, ge=1, le=256)
    """How many processes may run inference."""
    loaded_plans: int = Field(4, ge=1)
    """How many plans each inference process keeps loaded."""
    max_sequences: int = Field(64, ge=1)
    """How many sequences each inference process may have open."""
    max_state_memory: Bytes | None = None
    """The state that each inference process's sequences may hold (default: a quarter of --worker-memory)."""
    sequence_timeout: float = Field(300, gt=0)
    """The seconds that a sequence may be idle before its state is dropped."""
    queue: int = Field(64, ge=0)
    """How many requests may wait for a worker."""
    plan_timeout: float = Field(900, gt=0)
    """The seconds that planning one request may take."""
    infer_timeout: float = Field(300, gt=0)
    """The seconds that one inference may take, including the time to load the plan."""
    header_timeout: float = Field(20, gt=0)
    """The seconds in which a client must send a request's header."""
    stall_timeout: float = Field(60, gt=0)
    """The seconds that a client may pause while it sends a body or reads a reply."""
    worker_memory: Bytes | None = None
    """The memory that a worker may take (default: half of the machine's, or of the container's limit)."""
    provider_option: Annotated[tuple[str, ...], BeforeValidator(_shell_words)] = ()
    """A provider's option that no request is trusted with, for the devices of that name; may be repeated."""
    drain_timeout: int = Field(25, ge=0)
    """The seconds that running requests and jobs get to finish after SIGTERM."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest severity to log: debug, info, warning or error."""
    token: SecretStr | None = None
    """The bearer token. It has no flag, since other users can read a command line."""
