"""Input from a user's own sentences and their translations."""

from __future__ import annotations

from typing import Any

from lingo.core.data.catalogue import Listing
from lingo.tasks.mt import layouts
from lingo.tasks.mt.input_generator import BasePairInput

__all__ = ["ParallelTextInput"]


class ParallelTextInput(BasePairInput):
    """One set of the pairs in a folder of parallel files or tables, or in one table."""

    class Params(BasePairInput.Params):
        source_name: str | None = None
        """The source's column, or the end of its files' names, as `de` in `train.de`."""
        target_name: str | None = None
        """The target's column, or the end of its files' names."""
        strip_markup: bool = True
        """Reads only the sentences of parallel files that have WMT's or IWSLT's tags."""
        reads_bzip2_and_xz: bool = True
        """Reads files that are compressed so, as it does those of gzip."""

        _IN_OLDER_RUNS = {"strip_markup": False, "reads_bzip2_and_xz": False}

    LISTING_PARAMS = (
        *BasePairInput.LISTING_PARAMS,
        "source_name",
        "target_name",
        "strip_markup",
        "reads_bzip2_and_xz",
    )

    @classmethod
    def Layout(cls, p: Any) -> str:
        return layouts.LAYOUT

    @classmethod
    def List(cls, listing: Listing) -> layouts.Pairs:
        return layouts.List(listing)
