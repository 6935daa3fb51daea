"""Counting the rows that a reader leaves out, so that none goes without a word."""

import collections

import numpy as np

from diffperf.errors import InputError


class Skipped(collections.Counter[str]):
    """How many rows are left out for each reason."""

    def drop(self, keep: np.ndarray, rows: np.ndarray, reason: str) -> None:
        """Take some rows out of the mask `keep`, and count those that were in it."""
        self[reason] += int((rows & keep).sum())
        keep &= ~rows

    def notes(self, source: str, any_kept: object, *earlier: str) -> tuple[str, ...]:
        """A note for each reason. If no row of the source is kept, they make an error."""
        counts = [(why, count) for why, count in self.most_common() if count]
        notes = (*earlier, *(f"skipped {counted(n, 'row')} with {why}" for why, n in counts))
        if not any_kept:
            reasons = "; ".join(notes[:12]) or "it has none"
            raise InputError(f"no row of this {source} can be used: {reasons}")
        return notes


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
