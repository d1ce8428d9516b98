"""Compiling the C++ kernels: `python -m irlnx.kernels.native.build`. Installing irlnx runs this.

There is one shared library for each instruction set. In a single library the linker would merge the
inline functions of different sets, and could leave AVX-512 code on the portable path.

The installer runs this file by itself, so it imports only from the standard library.
"""

import hashlib
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata, util
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).with_name("src")
FOLDER = Path(__file__).with_name("lib")
RECORD = FOLDER / "build.json"
"""What the libraries in `FOLDER` were built from, or why there are none."""

_FLAGS = [
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    "-Wno-psabi",
    # GCC then unrolls short loops, and keeps independent chains interleaved. Clang ignores both.
    "-fpeel-loops",
    "-fno-tree-ter",
]

_ARITHMETIC = ["-fno-fast-math", "-ffp-contract=fast", "-fno-math-errno"]
"""Flags that come after the user's, since the kernels are wrong under fast math."""

_VECTORISED = ("induction.cpp", "linear.cpp", "columns.cpp")
"""The sources that are compiled for each instruction set."""

_SHARED = ("handlers.cpp", "layout.cpp")
"""The sources that are compiled once, for any processor."""


def instruction_sets() -> dict[str, list[str]]:
    """Return the compiler's flags for each build that suits this kind of processor, slowest first.

    The portable build uses NEON on 64-bit Arm, and SSE2 on x86-64.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return {"portable": []}
    avx2 = ["-mavx2", "-mfma"]
    avx512 = [*avx2, "-mavx512f", "-mavx512dq", "-mavx512vl"]
    return {"portable": [], "avx2": avx2, "avx512": avx512}


def library_path(name: str) -> Path:
    """Return the path of the shared library for the instruction set with this name."""
    return FOLDER / f"kernels-{name}.so"


def fingerprint() -> str:
    """Return a digest of the C++ sources and of the platform, which shows if a build is stale."""
    digest = hashlib.sha256(f"{sys.platform} {platform.machine()} {_FLAGS}".encode())
    for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def release(version: str) -> tuple[int, ...]:
    """Return the first three numbers of a version, such as (0, 10, 2)."""
    return tuple(int(part) for part in version.split(".")[:3] if part.isdigit())


def record() -> dict[str, Any]:
    """Return what the last build recorded, or an empty dict if that cannot be read."""
    try:
        return json.loads(RECORD.read_text("utf-8"))
    except (OSError, ValueError):
        return {}


def build(names: list[str] | None = None) -> str | None:
    """Build the libraries, unless they are up to date. Return None, or else why that failed.

    `$CXX` names the compiler, and `$CXXFLAGS` adds to its flags. `names` picks some of the
    `instruction_sets`; the portable one is always needed.
    """
    try:
        return _build(names)
    except OSError as failure:
        return f"{FOLDER} could not be written ({failure.strerror})"
    except metadata.PackageNotFoundError:
        return "jaxlib, which has the headers, is not installed"


def _build(names: list[str] | None) -> str | None:
    """Build the libraries and record how that went. Return None, or else the compiler's failure."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    sets = instruction_sets()
    if names:
        sets = {name: flags for name, flags in sets.items() if name in ("portable", *names)}
    wanted: dict[str, Any] = {
        "fingerprint": fingerprint(),
        "jaxlib": metadata.version("jaxlib"),
        "command": compiler + extra,
        "builds": list(sets),
        "error": None,
    }
    last = record()
    # A build from older headers runs on this jaxlib too.
    fits = bool(last) and release(last["jaxlib"]) <= release(wanted["jaxlib"])
    is_same = last | {"jaxlib": wanted["jaxlib"]} == wanted
    if fits and is_same and all(library_path(name).exists() for name in sets):
        return None
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.so"):
        old.unlink()
    error = None
    try:
        _compile([*compiler, *_FLAGS, *extra, *_ARITHMETIC], sets)
    except OSError as failure:
        error = f"the C++ compiler {compiler[0]!r} could not be run ({failure.strerror})"
    except subprocess.CalledProcessError as failure:
        lines = [line for line in failure.stderr.splitlines() if "error" in line]
        error = f"the C++ compiler {compiler[0]!r} failed ({(lines or [failure])[0]})"
    RECORD.write_text(json.dumps(wanted | {"error": error}, indent=2), "utf-8")
    return error


def _compile(command: list[str], sets: dict[str, list[str]]) -> None:
    """Compile and link a library for each of the instruction `sets`, using all the cores."""
    jaxlib: Any = util.find_spec("jaxlib")
    headers = Path(jaxlib.origin).with_name("include")

    def run(arguments: list[Any]) -> None:
        subprocess.run(
            [*command, *arguments], check=True, capture_output=True, text=True, errors="replace"
        )

    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:

        def compile_one(source: str, name: str) -> Path:
            made = Path(scratch, f"{source}.{name}.o")
            run([*sets[name], "-isystem", headers, "-c", SOURCES / source, "-o", made])
            return made

        jobs = [(source, name) for source in _VECTORISED for name in sets]
        jobs += [(source, "portable") for source in _SHARED]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = dict(zip(jobs, pool.map(lambda job: compile_one(*job), jobs), strict=True))
        for name in sets:
            own = [objects[source, name] for source in _VECTORISED]
            shared = [objects[source, "portable"] for source in _SHARED]
            linked = Path(scratch, f"{name}.so")
            run(["-shared", *own, *shared, "-o", linked])
            linked.replace(library_path(name))


if __name__ == "__main__":
    sys.exit(build(sys.argv[1:]))
