"""The parts of launch/tokenize."""


class InputError(Exception):
    """A mistake of the user's, reported without a traceback."""
