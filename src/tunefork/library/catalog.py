"""The models that have short ids."""

import json
from importlib.resources import files


def catalog() -> dict[str, str]:
    """Each id, in small letters, with its repository on the hub."""
    models = json.loads(files("tunefork.library").joinpath("catalog.json").read_bytes())["models"]
    return {model_id: model["repo"] for model_id, model in models.items()}
