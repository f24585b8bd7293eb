"""Take waived findings out of a SARIF file: GitHub ignores `suppressions`, and shows them open."""

import json
import sys
from pathlib import Path

path = Path(sys.argv[1])
report = json.loads(path.read_bytes())
for run in report.get("runs", ()):
    run["results"] = [result for result in run["results"] if not result.get("suppressions")]
path.write_text(json.dumps(report, indent=2) + "\n")
