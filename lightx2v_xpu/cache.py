"""Where the package keeps what it can measure or build again."""

import os
from pathlib import Path

FOLDER_VARIABLE = "LIGHTX2V_XPU_CACHE"


def cache_folder() -> Path:
    if named := os.environ.get(FOLDER_VARIABLE):
        return Path(named)
    import platformdirs  # ComfyUI lacks it, and so the node names a folder.

    return platformdirs.user_cache_path("lightx2v-xpu", appauthor=False)
