"""The one exception and the one warning that users are meant to see."""


class LRSError(ValueError):
    """Bad input or an unsupported set-up. The message names the cause and the fix."""


class LRSWarning(UserWarning):
    """Something that works but may not be what the user meant."""
