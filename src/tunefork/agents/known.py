"""The agents: where each keeps its settings, and what it must be told."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunefork.agents.connections import Settings
from tunefork.agents.documents import Keys
from tunefork.errors import RequestError
from tunefork.platform.files import program_folder

PROVIDER = "tunefork"
NO_KEY = "none"  # several agents refuse to run without one

_WAIT_SECONDS = 3600  # a long prompt on a slow machine

Launch = tuple[list[str], dict[str, str]]  # arguments and environment


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    window: int
    key: str
    hosted: tuple[tuple[str, int], ...] = ()  # the names and windows of models to switch to

    @property
    def offered(self) -> list["Target"]:
        others = (replace(self, model=name, window=window) for name, window in self.hosted if name != self.model)
        return [self, *others]

    @property
    def api(self) -> str:
        return f"{self.url}/v1"

    @property
    def reply(self) -> int:
        return min(8192, self.window // 4)

    @property
    def recent(self) -> int:
        """Tokens that a compaction keeps as they are."""
        return min(20000, self.window // 4)

    @property
    def qualified(self) -> str:
        return f"{PROVIDER}/{self.model}"


@dataclass(frozen=True)
class Agent:
    name: str
    program: str
    install: str
    least_window: int  # twice its own preamble and tools, or what it insists on
    settings: Callable[[Target], Settings]
    launch: Callable[[Target], Launch] | None = None  # if it can be pointed at the server without saved settings


def _path(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()


def _provider(target: Target, **more: object) -> dict[str, Any]:
    models = [
        {"id": each.model, "name": each.model, "reasoning": True, "contextWindow": each.window, "maxTokens": each.reply}
        for each in target.offered
    ]
    return {
        "baseUrl": target.api,
        "api": "openai-completions",
        "apiKey": target.key,
        "models": models,
        **more,
    }


def _compaction(target: Target) -> dict[Keys, Any]:
    return {
        ("compaction", "reserveTokens"): min(16384, target.window // 4),
        ("compaction", "keepRecentTokens"): target.recent,
    }


def _pi(target: Target) -> Settings:
    folder = _path("PI_CODING_AGENT_DIR", "~/.pi/agent")
    return {
        folder / "models.json": {("providers", PROVIDER): _provider(target)},
        folder / "settings.json": {
            ("defaultProvider",): PROVIDER,
            ("defaultModel",): target.model,
            ("httpIdleTimeoutMs",): 0,
            **_compaction(target),
        },
    }


def _oh_my_pi(target: Target) -> Settings:
    provider = _provider(target, compat={"streamIdleTimeoutMs": 1000 * _WAIT_SECONDS})
    folder = _path("PI_CODING_AGENT_DIR", "~/.omp/agent")
    roles = ["default", "smol", "slow"] if target.hosted else ["default"]  # it would fill the others by models' names
    return {
        folder / "models.yml": {("providers", PROVIDER): provider},
        folder / "config.yml": {**{("modelRoles", role): target.qualified for role in roles}, **_compaction(target)},
    }


def _opencode_provider(target: Target) -> dict[str, Any]:
    models = {each.model: {"limit": {"context": each.window, "output": each.reply}} for each in target.offered}
    return {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": target.api, "apiKey": target.key},
        "models": models,
    }


def _opencode_models(target: Target) -> dict[str, str]:
    """Left to itself, it would look among the hosted models for a small one to write titles."""
    return dict.fromkeys(["model", "small_model"] if target.hosted else ["model"], target.qualified)


def _opencode(target: Target) -> Settings:
    commented = _path("XDG_CONFIG_HOME", "~/.config") / "opencode/opencode.jsonc"
    path = _path("OPENCODE_CONFIG", str(commented if commented.exists() else commented.with_suffix(".json")))
    models: dict[Keys, Any] = {(role,): model for role, model in _opencode_models(target).items()}
    return {path: {**models, ("provider", PROVIDER): _opencode_provider(target)}}


def _launch_opencode(target: Target) -> Launch:
    settings = {**_opencode_models(target), "provider": {PROVIDER: _opencode_provider(target)}}
    return [], {"OPENCODE_CONFIG_CONTENT": json.dumps(settings)}


def _hermes(target: Target) -> Settings:
    model = {"provider": "custom", "base_url": target.api, "default": target.model, "api_key": target.key}
    values: dict[Keys, Any] = {("model", key): value for key, value in model.items()}
    values |= {("model", "context_length"): target.window, ("agent", "local_stream_stale_timeout"): _WAIT_SECONDS}
    return {_path("HERMES_HOME", str(program_folder("hermes"))) / "config.yaml": values}


def _openclaw(target: Target) -> Settings:
    return {
        _path("OPENCLAW_CONFIG_PATH", "~/.openclaw/openclaw.json"): {
            ("models", "providers", PROVIDER): _provider(target, timeoutSeconds=_WAIT_SECONDS),
            ("agents", "defaults", "model", "primary"): target.qualified,
            ("agents", "defaults", "compaction", "keepRecentTokens"): target.recent,
        }
    }


def _codex_values(target: Target) -> dict[Keys, Any]:
    provider = {"name": PROVIDER, "base_url": target.api, "wire_api": "responses"}
    return {
        ("model",): target.model,
        ("model_provider",): PROVIDER,
        ("model_context_window",): target.window,
        ("model_auto_compact_token_limit",): target.window - target.reply,
        **{("model_providers", PROVIDER, key): value for key, value in provider.items()},
        ("model_providers", PROVIDER, "stream_idle_timeout_ms"): 1000 * _WAIT_SECONDS,
    }


def _codex(target: Target) -> Settings:
    key: Keys = "model_providers", PROVIDER, "experimental_bearer_token"
    return {_path("CODEX_HOME", "~/.codex") / "config.toml": _codex_values(target) | {key: target.key}}


def _launch_codex(target: Target) -> Launch:
    """The key stays out of the arguments, which other users can read."""
    values = _codex_values(target) | {("model_providers", PROVIDER, "env_key"): "TUNEFORK_API_KEY"}
    overrides = [f"{'.'.join(keys)}={json.dumps(value, ensure_ascii=False)}" for keys, value in values.items()]
    return [word for override in overrides for word in ("-c", override)], {"TUNEFORK_API_KEY": target.key}


def _claude_environment(target: Target) -> dict[str, str]:
    waits = "API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS"
    menu = {"ANTHROPIC_CUSTOM_MODEL_OPTION": target.offered[1].model} if target.offered[1:] else {}  # it takes one
    return dict.fromkeys(waits, str(1000 * _WAIT_SECONDS)) | {
        **menu,
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        "ANTHROPIC_MODEL": target.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.window),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
    }


def _claude_code(target: Target) -> Settings:
    values: dict[Keys, Any] = {("env", name): value for name, value in _claude_environment(target).items()}
    values["permissions", "defaultMode"] = "default"  # its automatic mode vets each command by a 33k-token request
    return {_path("CLAUDE_CONFIG_DIR", "~/.claude") / "settings.json": values}


def _launch_claude(target: Target) -> Launch:
    return ["--permission-mode", "default"], _claude_environment(target)


def _cline(target: Target) -> Settings:
    kind = "openai-compatible"
    settings = {"provider": kind, "apiKey": target.key, "model": target.model, "baseUrl": target.api}
    entry = {"settings": settings | {"contextWindow": target.window}, "tokenSource": "manual"}
    entry["updatedAt"] = "1970-01-01T00:00:00.000Z"  # it insists on one
    path = _path("CLINE_DATA_DIR", "~/.cline/data") / "settings/providers.json"
    return {path: {("version",): 1, ("lastUsedProvider",): kind, ("providers", kind): entry}}


AGENTS = (
    Agent("pi", "pi", "npm install -g @earendil-works/pi-coding-agent", 4096, _pi),
    Agent("opencode", "opencode", "npm install -g opencode-ai", 16_000, _opencode, _launch_opencode),
    Agent("hermes", "hermes", "pip install hermes-agent", 64_000, _hermes),
    Agent("openclaw", "openclaw", "npm install -g openclaw", 26_000, _openclaw),
    Agent("codex", "codex", "npm install -g @openai/codex", 24_000, _codex, _launch_codex),
    Agent("claude-code", "claude", "npm install -g @anthropic-ai/claude-code", 28_000, _claude_code, _launch_claude),
    Agent("oh-my-pi", "omp", "npm install -g bun @oh-my-pi/pi-coding-agent", 40_000, _oh_my_pi),
    Agent("cline", "cline", "npm install -g cline", 12_000, _cline),
)


def agent_named(name: str) -> Agent:
    for agent in AGENTS:
        if name.lower() in (agent.name, agent.program):
            return agent
    raise RequestError(f"unknown agent {name!r:.40}; the agents are {', '.join(agent.name for agent in AGENTS)}")
