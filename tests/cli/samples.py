"""Made-up logs."""

import random
import subprocess
import sys
from datetime import UTC, datetime

START = 1_710_496_800  # 2024-03-15 10:00:00 UTC
COMMAND = [sys.executable, "-m", "fastlimit"]


def access_line(client="203.0.113.1", second=0, user="-", rest='"GET /a?b HTTP/1.1" 200 5 "-" "curl/8.5"'):
    return f"{client} - {user} [{datetime.fromtimestamp(START + second, UTC):%d/%b/%Y:%H:%M:%S %z}] {rest}\n"


def table(rows, header="time,key"):
    return "".join(f"{line}\n" for line in [header, *(",".join(map(str, row)) for row in rows)])


def traffic(requests, clients, seconds):
    """Rows of milliseconds and key, out of order, with a few heavy clients and many ties."""
    rng = random.Random(1)
    return [
        (START * 1000 + 250 * rng.randrange(4 * seconds), f"c{int(clients * rng.random() ** 3)}")
        for _ in range(requests)
    ]


def fastlimit(*arguments, **options):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=120, **options)
