"""The error that front ends show as one line."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, if there is one, the fix."""
