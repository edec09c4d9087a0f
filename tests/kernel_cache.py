"""Where the tests keep compiled kernels.

`python -m tests.kernel_cache GPU` compiles those that every server readies as it starts. Otherwise each of the first
few dozen servers would start to compile them, and be stopped before it had finished.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "build/test-cache"  # kept between runs, so that reruns are quick


def environment(folder=FOLDER):
    """The variables that send every compiler's cache to `folder`, and leave downloaded models where they are."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return {
        "HF_HOME": os.environ.get("HF_HOME", str(usual / "huggingface")),
        "XDG_CACHE_HOME": str(folder),
        "CUPY_CACHE_DIR": str(folder / "cupy"),
    }


def share_with(folder):
    """Let another cache use this one's CPU and OpenCL kernels."""
    for part in ("tensorhold/kernels", "pocl"):
        (FOLDER / part).mkdir(parents=True, exist_ok=True)
        (folder / part).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / part).symlink_to(FOLDER / part)


if __name__ == "__main__":
    from tensorhold_server.devices import open_device

    device = open_device(sys.argv[1])
    device.warm()
    device.programs.wait()
