"""The features that inference keeps, so that concurrent clients do not evict each other's images."""

from collections.abc import Iterable

MAX_RECENT_IMAGES = 16


def keep_recent_images[Entry](entries: dict[str, Entry], used_keys: Iterable[str]) -> tuple[tuple[str, Entry], ...]:
    """Return the most recently used of `entries`, which are oldest first, including all of `used_keys`."""
    used = {key: entries[key] for key in used_keys}
    earlier = [item for item in entries.items() if item[0] not in used]
    return (*earlier, *used.items())[-max(MAX_RECENT_IMAGES, len(used)) :]
