"""`lint.py lint|format [FILE...]`: checks or formats the given files, or all of the project's."""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
DATABASE = BUILD / "tidy"
PASSED = Path(sys.prefix) / "tidy-passed"
# Parsing these would take a third of clang-tidy's time. The build does without, and so finds any that a file lacks.
PRECOMPILED = DATABASE / "standard.pch"
STANDARD_HEADERS = "algorithm array cmath filesystem functional map memory numeric optional set string variant vector"
# A precompiled header suits only the options of code generation that it was made with. No check depends on them.
CODE_OPTION = re.compile(r" -[Of]\S+")
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)

# What each folder may include besides itself; see docs/architecture.md.
BELOW_TRAINING = ["runtime", "ops", "models", "compiler", "executor", "data"]
BELOW_JOBS = [*BELOW_TRAINING, "backends/cpu", "backends/cluster", "training", "recipe"]
MAY_INCLUDE = {
    "include": [],
    "runtime": [],
    "ops": ["runtime"],
    "models": ["runtime", "ops"],
    "compiler": ["runtime", "ops"],
    "executor": ["runtime", "ops", "compiler"],
    "backends/cpu": ["runtime", "ops"],
    "backends/cuda": ["runtime", "ops"],
    "backends/cluster": ["runtime", "ops"],
    "data": ["runtime"],
    "training": BELOW_TRAINING,
    "recipe": [*BELOW_TRAINING, "training"],
    "jobs": BELOW_JOBS,
    "cli": [*BELOW_JOBS, "jobs"],
    "api": [*BELOW_JOBS, "jobs", "include"],
    "python": ["include"],
}


def project_files() -> list[Path]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    return [Path(name) for name in names if (ROOT / name).is_file()]


def folder_of(path: Path) -> str | None:
    return next((folder for folder in MAY_INCLUDE if path.is_relative_to(folder)), None)


def includes_go_the_right_way(files: list[Path]) -> bool:
    sound = True
    for file in files:
        if (folder := folder_of(file)) is None:
            continue
        for name in INCLUDE.findall((ROOT / file).read_text()):
            if (ROOT / name).exists() and folder_of(Path(name)) not in (folder, *MAY_INCLUDE[folder]):
                print(f"{file}: {folder}/ may not include {name}")
                sound = False
    return sound


@cache
def direct_includes(file: Path) -> list[Path]:
    names = INCLUDE.findall(file.read_text())
    places = (ROOT, ROOT / "include", file.parent)
    return [place / name for name in names for place in places if (place / name).is_file()]


def fingerprint(file: Path, command: str) -> str:
    """Covers all that clang-tidy's verdict depends on, so that an unchanged file need not be checked again."""
    seen, waiting = set(), [file]
    while waiting:
        if (current := waiting.pop()) not in seen:
            seen.add(current)
            waiting += direct_includes(current)
    settings = [path for parent in file.parents if (path := parent / ".clang-tidy").exists()]
    digest = hashlib.sha256(command.replace(str(ROOT), "").encode())
    for path in [*sorted(seen), *settings]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def tidy_one(file: Path, command: str) -> bool:
    stamp = PASSED / fingerprint(file, command)
    if stamp.exists():
        return True
    extras = [f"--extra-arg={word}" for word in ("-Wno-unknown-warning-option", "-include-pch", PRECOMPILED)]
    arguments = ["clang-tidy", "--quiet", "-p", str(DATABASE), *extras, str(file)]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def precompile_standard_headers(compiler: str) -> None:
    """From the compiler's own C++ library, which clang-tidy finds beside it."""
    header = PRECOMPILED.with_suffix(".h")
    header.write_text("".join(f"#include <{name}>\n" for name in STANDARD_HEADERS.split()))
    clang = ["clang", "--driver-mode=g++", "--no-default-config", "-ccc-install-dir", str(Path(compiler).parent)]
    options = ["-std=c++20", "-DNDEBUG", "-fpch-instantiate-templates", "-x", "c++-header"]
    subprocess.run([*clang, *options, str(header), "-o", str(PRECOMPILED)], check=True)


def tidy(files: list[Path]) -> bool:
    """Kernel sources are checked as the host compiles them for the tests, since clang-tidy cannot read nvcc's flags."""
    subprocess.run(["cmake", "--build", BUILD, "--target", "build.ninja"], check=True, stdout=subprocess.DEVNULL)
    PASSED.mkdir(exist_ok=True)
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    entries = [entry for entry in entries if "nvcc" not in entry["command"]]
    DATABASE.mkdir(exist_ok=True)
    plain = [entry | {"command": CODE_OPTION.sub("", entry["command"])} for entry in entries]
    (DATABASE / "compile_commands.json").write_text(json.dumps(plain))
    precompile_standard_headers(entries[0]["command"].split()[0])
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    chosen = [ROOT / file for file in files if ROOT / file in commands]
    with ThreadPoolExecutor(int(os.environ.get("ORTRAIN_JOBS", os.cpu_count() or 1))) as pool:
        return all(list(pool.map(lambda file: tidy_one(file, commands[file]), chosen)))


def run(command: list[str], files: list[Path]) -> bool:
    return not files or subprocess.run([*command, *map(str, files)], cwd=ROOT, check=False).returncode == 0


def main() -> int:
    job, *names = sys.argv[1:]
    files = project_files()
    if names:
        chosen = [Path(name).resolve().relative_to(ROOT) for name in names]
        files = [file for file in files if any(file.is_relative_to(path) for path in chosen)]
    native = [file for file in files if file.suffix in (".h", ".cpp", ".cu", ".cuh")]
    python = [file for file in files if file.suffix in (".py", ".pyi")]
    if job == "format":
        results = [run(["clang-format", "-i"], native), run(["ruff", "format", "--quiet"], python)]
    else:
        results = [
            includes_go_the_right_way(native),
            run(["clang-format", "--dry-run", "--Werror"], native),
            run(["ruff", "format", "--check", "--quiet"], python),
            run(["ruff", "check", "--quiet"], python),
            run(["mypy"], [file for file in python if not file.is_relative_to("tests")]),
            tidy(native),
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
