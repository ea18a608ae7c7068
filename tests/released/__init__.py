import os
import shutil
from pathlib import Path

FOLDER = Path(__file__).parent
STAMP = 1_700_000_000 * 10**9


def restore(release, target):
    """Copies a release's files into ``target``, with the time stamps that their fingerprints cover."""
    shutil.copytree(FOLDER / release, target, dirs_exist_ok=True)
    for path in target.rglob("*"):
        os.utime(path, ns=(STAMP, STAMP))
