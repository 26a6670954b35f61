"""Link the packages that dci-lightning declares, and theirs, from this environment into another's site-packages."""

import sys
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

pending, visited = [("dci-lightning", "")], set()
while pending:
    if (entry := pending.pop()) in visited:
        continue
    visited.add(entry)
    for requirement in map(Requirement, distribution(entry[0]).requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": entry[1]}):
            pending += [(requirement.name, extra) for extra in ("", *requirement.extras)]

for package in (distribution(name) for name, _ in visited if name != "dci-lightning"):
    for name in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
        if not (link := Path(sys.argv[1], name)).exists():
            link.symlink_to(package.locate_file(name))
