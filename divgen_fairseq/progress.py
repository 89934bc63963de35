"""Progress reports on standard error."""

import sys
from collections.abc import Iterable, Sized

_DELAY_SECONDS = 1.0


def track_progress[T](items: Iterable[T], label: str) -> Iterable[T]:
    """Iterate with a progress bar, if standard error is a terminal and the loop takes over a second.

    Args:
        items: The values to yield.
        label: Text before the bar.
    """
    if sys.stderr is None or not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    is_unsized = not isinstance(items, Sized)
    return tqdm(items, label, leave=False, unit="", unit_scale=is_unsized, delay=_DELAY_SECONDS)


def log_stage(stage: str) -> None:
    """Report the start of work whose duration is unknown.

    Args:
        stage: One line that describes the work.
    """
    print(stage, file=sys.stderr, flush=True)
