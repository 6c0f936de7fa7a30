"""The command line prints a `UserError` as one line, without a traceback."""


class UserError(Exception):
    """The user can fix this error, and the message names its cause."""
