"""The one root exception."""


class PairError(Exception):
    """A problem that the user can fix. The message names the cause and, where there is one, the remedy."""


class DiskFullError(PairError):
    """A write found no room. Unlike a bad record, it can never be skipped."""
