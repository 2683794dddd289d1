"""The only exception type that users are expected to see."""


class UserError(Exception):
    """Invalid input or state that the user can correct. The one-line message names the remedy."""
