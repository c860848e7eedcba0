"""Makes an installed ortrain independent of its build's dependency folder, whose Python runs this.

bundle.py copy PREFIX BINARY...  copies the libraries that the binaries load, and their notices, into PREFIX
bundle.py rename PREFIX PATCHELF  gives them names of their own, for a wheel
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

DEPENDENCIES = Path(sys.prefix).resolve()
# Their code is compiled into ours.
HEADER_ONLY = ("cli11", "nlohmann_json", "tomlplusplus", "nanobind")
# One of each must serve a whole process, and any recent one will do.
SHARED_WITH_OTHERS = ("libgomp.", "libgcc_s.")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def loaded_libraries(binary: str) -> dict[str, Path]:
    """Those that come from the dependency folder, by the name under which they are asked for."""
    found = re.findall(r"^\s*(\S+) => (.+) \(0x", output_of("ldd", binary), re.MULTILINE)
    return {name: Path(path).resolve() for name, path in found if Path(path).resolve().is_relative_to(DEPENDENCIES)}


def write_notices(folder: Path, libraries: set[Path]) -> None:
    lines = ["ortrain bundles the following. The text of each licence is in the folder of that name.", ""]
    for record in sorted((DEPENDENCIES / "conda-meta").glob("*.json")):
        package = json.loads(record.read_text())
        name = package["name"]
        if name not in HEADER_ONLY and not any(DEPENDENCIES / file in libraries for file in package["files"]):
            continue
        lines.append(f"{name} {package['version']}: {package.get('license', 'see its folder')}")
        texts = Path(package.get("extracted_package_dir", "")) / "info" / "licenses"
        own = [DEPENDENCIES / file for file in package["files"] if file.startswith("share/licenses/")]
        (folder / name).mkdir(parents=True, exist_ok=True)
        if texts.is_dir():
            shutil.copytree(texts, folder / name, dirs_exist_ok=True)
        for file in own:
            shutil.copy(file, folder / name)
        if not own and not texts.is_dir():
            print(
                f"bundle: the package cache has no licence text of {name}; add it before you redistribute",
                file=sys.stderr,
            )
    (folder / "NOTICES.txt").write_text("\n".join(lines) + "\n")


def copy(prefix: Path, binaries: list[str]) -> None:
    libraries = {name: path for binary in binaries for name, path in loaded_libraries(binary).items()}
    folder = prefix / "lib" / "ortrain"
    folder.mkdir(parents=True, exist_ok=True)
    # Each of them already looks for the others in its own folder.
    for name, path in libraries.items():
        output_of("strip", "--strip-unneeded", "-o", folder / name, path)
    write_notices(prefix / "share" / "licenses" / "ortrain", set(libraries.values()))


def weaken_unique_symbols(library: Path) -> None:
    """The loader shares GNU's unique symbols between all libraries, whatever their names. Two copies of libstdc++
    would then share the numbers of their locales' facets, but not the facets, and crash."""
    size, unique, weak = 24, 10, 2  # An ELF64 symbol's bytes, and two of the bindings in its fifth.
    section = re.search(r"\.dynsym +DYNSYM +\w+ (\w+) (\w+)", output_of("readelf", "--wide", "--sections", library))
    assert section is not None
    start, length = (int(number, 16) for number in section.groups())
    content = bytearray(library.read_bytes())
    for info in range(start + 4, start + length, size):
        if content[info] >> 4 == unique:
            content[info] = weak << 4 | content[info] & 15
    library.write_bytes(content)


def rename(prefix: Path, patchelf: str) -> None:
    """A process loads one library of each name, and Python may already have an older libstdc++ or libz."""
    bundled = [file for file in (prefix / "lib" / "ortrain").iterdir() if not file.name.startswith(SHARED_WITH_OTHERS)]
    names = {file.name: file.name.replace(".so", "-ortrain.so", 1) for file in bundled}
    for file in bundled:
        output_of(patchelf, "--set-soname", names[file.name], file.rename(file.with_name(names[file.name])))
    replacements = [word for old, new in names.items() for word in ("--replace-needed", old, new)]
    for file in [*prefix.rglob("*.so*"), *(prefix / "bin").iterdir()]:
        if names.keys() & output_of(patchelf, "--print-needed", file).split():
            output_of(patchelf, *replacements, file)
        weaken_unique_symbols(file)


def main() -> None:
    job, prefix, *rest = sys.argv[1:]
    if job == "copy":
        copy(Path(prefix), rest)
    else:
        rename(Path(prefix), *rest)


if __name__ == "__main__":
    main()
