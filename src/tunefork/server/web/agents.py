"""The agents, as the Connections page sees them."""

import shutil
from pathlib import Path

from tunefork.agents import connections
from tunefork.agents.known import AGENTS, NO_KEY, Agent, Target, agent_named
from tunefork.chat.conversation import Json
from tunefork.errors import RequestError, TuneforkError
from tunefork.server.hosted.models import HostedModels
from tunefork.server.supervisor import Supervisor


def listing(target: Target) -> list[Json]:
    return [_describe(agent, target) for agent in AGENTS]


def connect(name: str, target: Target) -> list[Path]:
    agent = agent_named(name)
    if not target.model:
        raise RequestError("choose a model first, so that the agent can be told its name and window")
    return connections.connect(agent.name, agent.settings(target))


def disconnect(name: str) -> list[Path]:
    return connections.disconnect(agent_named(name).name)


def target(url: str, supervisor: Supervisor, hosted: HostedModels, api_key: str | None) -> Target:
    offered = tuple((remote.name, remote.context) for remote in hosted.listing())
    return Target(url, supervisor.name, supervisor.window, api_key or NO_KEY, offered)


def _describe(agent: Agent, target: Target) -> Json:
    """A connection is `current` if the agent's settings still name this server and the served model."""
    facts: Json = {"name": agent.name, "program": agent.program, "install": agent.install}
    facts |= {"least_window": agent.least_window, "installed": shutil.which(agent.program) is not None}
    facts |= {"files": [], "current": False, "error": None}
    try:
        facts["files"] = list(map(str, connections.edited_files(agent.name)))
        facts["current"] = bool(facts["files"]) and connections.in_force(agent.settings(target))
    except (TuneforkError, OSError) as error:
        facts["error"] = str(error)
    return facts
