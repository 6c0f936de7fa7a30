"""The error that the command line prints as one line, without a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause."""
