"""Clears the cache that its argument names of what workers that are gone have left. It runs as the team's user."""

import sys
from pathlib import Path

from uniorch.core.data.file_cache import FileCache

if __name__ == "__main__":
    FileCache(Path(sys.argv[1])).sweep()
