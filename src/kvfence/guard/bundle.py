"""Copy kvfence, without its dependencies, to a volume that an engine's stock image then mounts.

`python -m kvfence.guard.bundle FOLDER` is the init container of deploy/engines/stock-image.yaml.
"""

import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
LAUNCHER = "#!/usr/bin/env python3\nfrom kvfence.cli import main\n\nmain()\n"


def write_bundle(folder: Path) -> None:
    """Write the package with its entry points, a .pth file that names it, and the command.

    A .pth file, because PYTHONPATH would replace the image's own and outrank its packages.
    """
    installed, library = distribution("kvfence"), folder / "lib"
    compiled = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGE, library / "kvfence", ignore=compiled, dirs_exist_ok=True)
    record = library / f"kvfence-{installed.version}.dist-info"
    record.mkdir(exist_ok=True)
    for name in ("METADATA", "entry_points.txt"):
        (record / name).write_text(installed.read_text(name) or "", encoding="utf-8")
    (folder / "kvfence.pth").write_text(f"{library.absolute()}\n")
    (folder / "kvfence").write_text(LAUNCHER)
    (folder / "kvfence").chmod(0o755)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit("kvfence: give one argument, the folder at which the volume is mounted")
    try:
        write_bundle(Path(sys.argv[1]))
    except OSError as error:
        sys.exit(f"kvfence: cannot copy the plugin: {error}")
