"""Prints a digest of the extension's sources.

The bundle's bytes depend on the folder that it was built in, so it cannot be compared with a
fresh build. `build` stores this digest beside it instead, and `check` and a test compare that.
"""

import hashlib
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = ("package.json", "package-lock.json", "tsconfig.json", "src/*.ts", "style/*")


def digest(folder: Path = HERE) -> str:
    total = hashlib.sha256()
    for pattern in SOURCES:
        for path in sorted(folder.glob(pattern)):
            text = path.read_text(encoding="utf-8")  # Whatever line ends the checkout has.
            total.update(f"{path.relative_to(folder).as_posix()}\0{text}\0".encode())
    return total.hexdigest()


if __name__ == "__main__":
    print(digest())
