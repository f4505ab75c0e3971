"""Runs mypy on the docs' examples, so that code which users copy passes their own type checks."""

import subprocess
import sys
from pathlib import Path

from tests.test_docs import PAGES, python_blocks

directory = Path("build/doc_types")
directory.mkdir(parents=True, exist_ok=True)
programs = {directory / f"{page.stem}_page.py": "\n".join(python_blocks(page)) for page in PAGES}
for path, code in programs.items():
    path.write_text(code, encoding="utf-8")
# Flask wraps middleware by assigning to a method, and one page imports `rate_limit` from two adapters.
options = [
    "--config-file=",
    "--disable-error-code=method-assign",
    "--disable-error-code=assignment",
    "--ignore-missing-imports",
    "--cache-dir",
    directory / "cache",
]
sys.exit(subprocess.call([sys.executable, "-m", "mypy", *options, *programs, "examples"]))
