"""What several commands say."""

import contextlib
from collections.abc import Iterator

from rollwright.storage.atomic import WriteError


def under(protocol: str | None) -> str:
    """The end of a sentence about scores."""
    return "" if protocol is None else f", as whole games under the {protocol} Atari protocol"


@contextlib.contextmanager
def advising(how: str) -> Iterator[None]:
    """If a file cannot be written, say how to go on."""
    try:
        yield
    except WriteError as error:
        raise WriteError(f"{error} What was saved is safe. To go on: {how}") from error
