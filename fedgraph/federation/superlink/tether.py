"""`python tether.py FOLDER PROGRAM ARGUMENT...` runs one of Flower's programs until standard input closes.

The parent holds the other end of that pipe, so the program ends and its folder goes however the parent dies.
"""

import os
import shutil
import sys
import threading
from importlib.metadata import distribution


def _end_with_parent(folder: str) -> None:
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    """Run the program in this process, beside a thread that waits for the parent to go."""
    threading.Thread(target=_end_with_parent, args=(sys.argv[1],), daemon=True).start()
    sys.argv = sys.argv[2:]
    distribution("flwr").entry_points[sys.argv[0]].load()()


if __name__ == "__main__":
    main()
