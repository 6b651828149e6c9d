"""How many bytes of a transfer go with one command. Large pieces save round trips, but polls wait behind them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from asyncrunner.backends.base import Unreachable

SMALLEST, LARGEST = 2**18, 2**22
QUICK_S, SLOW_S = 0.5, 4


@dataclass
class Piece:
    carried: int = 0  # bytes


class Pieces:
    """Their size follows the speed of the link."""

    def __init__(self, *, begin_large: bool = False) -> None:
        self.size = LARGEST if begin_large else SMALLEST

    @contextmanager
    def timed(self) -> Iterator[Piece]:
        """To put around the command that carries one."""
        now, size = asyncio.get_running_loop().time, self.size
        began, piece = now(), Piece()
        try:
            yield piece
        except Unreachable:
            self.size = SMALLEST  # or on a very slow link every try would reach its time limit
            raise
        seconds = now() - began
        if seconds < QUICK_S or piece.carried < SMALLEST / 4:  # with so little, the time was not the link's
            self.size = min(2 * size, LARGEST)
        elif seconds > SLOW_S:
            self.size = max(min(size, int(piece.carried * SLOW_S / seconds / 2)), SMALLEST)
