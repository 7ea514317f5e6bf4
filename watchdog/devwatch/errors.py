"""The one exception that reaches users as a message instead of a traceback."""


class UserError(ValueError):
    """Something that the user can fix. The text says what and how."""
