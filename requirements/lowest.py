"""Print a requirements file that pins each direct dependency in pyproject.toml to its lower bound.

A package that requirements.txt pins keeps that pin.
"""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements.txt").read_text(), re.MULTILINE))
    for requirement in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        if not (match := re.match(r"([\w-]+)>=([^,]+)", requirement)):
            raise SystemExit(f"The dependency {requirement!r} in pyproject.toml must start with a lower bound (>=).")
        name, lower_bound = match.groups()
        print(f"{name}=={pins.get(name, lower_bound)}")
