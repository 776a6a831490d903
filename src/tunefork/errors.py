"""The errors that tunefork raises on purpose. Each message is one line that names the cause."""


class TuneforkError(Exception):
    """The base of every error below."""


class ModelError(TuneforkError):
    """The model is missing, damaged, or of a kind that tunefork does not run."""


class DownloadError(TuneforkError):
    """The model could not be fetched from the hub."""


class ResourceError(TuneforkError):
    """The machine has too little memory or disk space, or a folder cannot be written."""


class RequestError(TuneforkError, ValueError):
    """An option, a prompt or a sampling setting is not valid."""


class ContextOverflowError(RequestError):
    """The prompt does not fit in the context. Prompts are never trimmed."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(tokens, context)
        self.tokens, self.context = tokens, context

    def __str__(self) -> str:
        return (
            f"This model's maximum context length is {self.context} tokens. "
            f"However, the prompt has {self.tokens} tokens. Shorten the prompt."
        )
