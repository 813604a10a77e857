"""Everything that speaks to SGLang."""


class StartupError(ValueError):
    """This launch cannot be served. The message names the cause and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(f"unified-cache: {message}")
        self.reason = message
