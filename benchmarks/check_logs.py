"""`kvfence check` on a large log, against `grep -c` on the same file.

    python -m benchmarks.check_logs [--megabytes 1000] [--style plain|kubectl|stern|docker]

The log is a prefill node's: batches and access lines, with a rejection every 5,000 requests. Each
command's best CPU time of three counts, start-up included. Exits 1 if the check takes over 10 times
as long as grep, needs 150 MB, or does not report the last rejection.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

STAMP = "[2026-10-20 11:02:03 TP0] "
START = (
    "server_args={'model_path': 'm', 'disaggregation_mode': 'prefill', 'device': 'cuda'}",
    "max_total_num_tokens=681280, chunked_prefill_size=8192, context_len=1048576, available_gpu",
)
REJECTION = (
    "Input length (700000 tokens) exceeds the maximum allowed length (681274 tokens). "
    "Use a shorter input or enable --allow-auto-truncate., self.rid='{:032x}'"
)
STYLES: dict[str, Callable[[str], str]] = {
    "plain": lambda line: line,
    "kubectl": lambda line: f"[pod/prefill-0/sglang] 2026-10-20T11:02:03.123456789Z {line}",
    "stern": lambda line: f"prefill-0 sglang {line}",
    "docker": lambda line: (
        json.dumps(
            {"log": line, "stream": "stderr", "time": "2026-10-20T11:02:03.123456789Z"},
            separators=(",", ":"),
        )
        + "\n"
    ),
}


def write_log(path: Path, size: int, style: str) -> str:
    """Return the id of the last rejected request."""

    def lines(*messages: str) -> bytes:
        return "".join(STYLES[style](f"{STAMP}{message}\n") for message in messages).encode()

    traffic = b"".join(
        lines(
            f"Prefill batch, #new-seq: 1, #new-token: {i}, #cached-token: {i % 97}, token usage: "
            "0.41, #running-req: 0, #queue-req: 0, #pending-token: 0, #bootstrap-req: 0, "
            f"#inflight-req: 1, cuda graph: False, input throughput (token/s): {i * 7.31:.2f}",
            f'INFO:     10.0.3.7:{40000 + i} - "POST /v1/chat/completions HTTP/1.1" 200 OK',
        )
        for i in range(5000)
    )
    rejections = 0
    with path.open("wb") as log:
        log.write(lines(*START))
        while log.tell() < size:
            rejections += 1
            log.write(traffic + lines(REJECTION.format(rejections)))
    return f"{rejections:032x}"


def measure(*command: str) -> tuple[float, float, str]:
    """CPU seconds, peak megabytes and output. It is piped: grep stops early on /dev/null."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000, output


def main() -> int:
    parser = argparse.ArgumentParser(description="Time kvfence check against grep -c.")
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--style", choices=STYLES, default="plain")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "prefill.log"
        last = write_log(log, options.megabytes * 10**6, options.style)
        grep = min(measure("grep", "-c", "exceeds the maximum", str(log))[0] for _ in range(3))
        check = (sys.executable, "-m", "kvfence", "check", str(log))
        runs = [measure(*check, "--engine-version", "0.5.19", "--format", "json") for _ in range(3)]
    seconds, memory = min(run[0] for run in runs), max(run[1] for run in runs)
    found = all(last in run[2] for run in runs)
    print(f"{options.megabytes:,} MB, {options.style}")
    print(f"grep -c        {grep:6.2f} s")
    print(f"kvfence check  {seconds:6.2f} s  {seconds / grep:.1f} times grep  {memory:.0f} MB")
    print(f"last rejection {'reported' if found else 'NOT REPORTED'}")
    return 0 if found and seconds <= 10 * grep and memory < 150 else 1


if __name__ == "__main__":
    sys.exit(main())
