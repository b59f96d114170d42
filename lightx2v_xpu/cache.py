"""Where the package keeps what it can measure or build again."""

import os
from pathlib import Path

import platformdirs

FOLDER_VARIABLE = "LIGHTX2V_XPU_CACHE"


def cache_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_path("lightx2v-xpu", appauthor=False))
