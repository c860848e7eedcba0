"""Checks ortrain on this machine's GPUs in nine minutes, going on past failures. Leaves one table and one archive.

It runs from the unpacked archive, needs no network, and compares with PyTorch if this Python has it.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import random
import re
import shutil
import signal
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ORTRAIN = str(HERE / "bin" / "ortrain")
TESTS = str(HERE / "bin" / "gpu_tests")
# The first is the headline.
SIZES = [(16, 512, 512), (1, 2960, 5264), (8, 64, 64)]
# With fewer pixels under its deepest BatchNorm, rounding to bf16 alone moves the update beyond the tolerance.
REHEARSAL_SIZES = [(4, 64, 48)]
# The bench's networks and their inputs, channels first.
NETWORKS = {
    "nnunet": (2, 1, 128, 128, 128),
    "keras": (16, 3, 256, 256),
    **dict.fromkeys(["resnet", "mobile", "convnext", "transformer", "shuffle", "diffusion"], (16, 3, 512, 512)),
}
REHEARSAL_NETWORKS = {"shuffle": (2, 3, 32, 32)}
# On an H100: how many times faster than each mode of PyTorch, and at most what share of its memory.
SPEED_TARGETS = {"eager": 1.5, "compiled": 1.15, "reduce-overhead": 1.15}
MEMORY_TARGET = 0.55
MOST_DATA_WAIT = 0.05
LOSS_TOLERANCE = 1e-2
# Rounding tips ReLUs, so our gradients may be this many times as far from float32's as PyTorch's mixed ones are.
GRADIENT_SLACK = 1.5

Size = tuple[int, ...]  # The samples, then the extents.


@dataclass
class Row:
    check: str
    verdict: str  # "ok", "FAILED", "skipped" or "missed": a target, which is no failure.
    detail: str = ""
    is_headline: bool = False


class CheckFailedError(Exception):
    pass


class NoTimeError(Exception):
    pass


def noisy_squares(seed: int, height: int, width: int) -> bytes:
    """Grey pixels with something to learn at every level of the network."""
    side, source = 24, random.Random(seed)
    rows = []
    for y in range(height):
        if y % side == 0:
            squares = b"".join(bytes([source.randrange(192)]) * side for _ in range(0, width, side))[:width]
        noise = source.randbytes(width).translate(bytes(range(64)) * 4)
        rows.append((int.from_bytes(squares, "big") + int.from_bytes(noise, "big")).to_bytes(width, "big"))
    return b"".join(rows)


def write_png(path: Path, pixels: bytes, width: int) -> None:
    def chunk(kind: bytes, content: bytes) -> bytes:
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", width, len(pixels) // width, 8, 0, 0, 0, 0)
    rows = b"".join(b"\0" + pixels[start : start + width] for start in range(0, len(pixels), width))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows, 1)) + chunk(b"IEND", b"")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def library_path() -> str:
    """Ours, the user's, and then the NVIDIA libraries that came with pip's wheels or with a toolkit."""
    wheels = [folder for place in sys.path for folder in sorted(Path(place).glob("nvidia/*/lib"))]
    folders = [HERE / "lib", os.environ.get("LD_LIBRARY_PATH", ""), *wheels, "/usr/local/cuda/lib64"]
    return ":".join(str(folder) for folder in folders if folder)


class Checker:
    def __init__(self, logs: Path, scratch: Path, rehearsal: bool, seconds: float) -> None:
        self.logs = logs
        self.scratch = scratch
        self.rehearsal = rehearsal
        self.sizes = REHEARSAL_SIZES if rehearsal else SIZES
        self.deadline = time.monotonic() + seconds
        self.precision = "bf16"
        self.gpus = 1
        self.ours: dict[Size, tuple[float, int]] = {}
        self.model = str(scratch / "unet.onnx")

    def file_for(self, name: str, suffix: str) -> Path:
        return self.logs / (re.sub(r"\W+", "-", name) + suffix)

    def run(self, name: str, command: list[str], seconds: float, variables: dict[str, str] | None = None) -> str:
        """Gives the standard output. PyTorch keeps its own libraries; everything else gets ours."""
        left = self.deadline - time.monotonic()
        if left <= 1:
            raise NoTimeError
        seconds *= 10 if self.rehearsal else 1
        print(f"... {name}", file=sys.stderr, flush=True)
        # Nothing that was tuned or tried before counts: it may have been on a busy GPU.
        caches = {"ORTRAIN_CACHE": str(self.scratch), "TORCHINDUCTOR_CACHE_DIR": str(self.scratch / "inductor")}
        environment = {"NCCL_SOCKET_IFNAME": "lo", **os.environ, **caches, **(variables or {})}
        if command[0] != sys.executable:
            environment["LD_LIBRARY_PATH"] = library_path()
        output, errors = self.file_for(name, ".out"), self.file_for(name, ".err")
        with output.open("w") as out, errors.open("w") as err:
            process = subprocess.Popen(command, env=environment, stdout=out, stderr=err, start_new_session=True)
        try:
            status = process.wait(min(seconds, left))
        except subprocess.TimeoutExpired:
            if left < seconds:
                raise NoTimeError from None
            raise CheckFailedError(f"it had not ended after {seconds:.0f} s") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if status != 0:
            last_lines = (errors.read_text(errors="replace") or output.read_text(errors="replace")).splitlines()[-1:]
            raise CheckFailedError(f"exit status {status}: {''.join(last_lines)[:160]}")
        return output.read_text(errors="replace")

    def versions(self) -> Iterator[Row]:
        listing = self.run("versions", [ORTRAIN, "devices"], 30)
        gpus = re.findall(r"^\s*cuda:\d.*", listing, re.MULTILINE)
        if gpus and "bf16" not in gpus[0]:
            self.precision = "fp16"
        self.gpus = len(gpus)
        yield Row("versions", "ok" if gpus else "FAILED", listing)
        self.run("new unet", [ORTRAIN, "new", "unet", "--out", self.model], 20)

    def tests(self, pattern: str, seconds: float, size: Size | None = None) -> Iterator[Row]:
        name = pattern if size is None else f"{pattern} at {label(size)}"
        results = self.file_for(name, ".json")
        results.unlink(missing_ok=True)
        variables = {} if size is None else {"ORTRAIN_MEASURED_SIZE": " ".join(map(str, size))}
        try:
            self.run(name, [TESTS, f"--gtest_filter={pattern}", f"--gtest_output=json:{results}"], seconds, variables)
        except CheckFailedError as error:
            if not results.exists():
                # The results are written only at the end, so after a crash the log has to tell what got how far.
                log = self.file_for(name, ".out")
                printed = log.read_text(errors="replace") if log.exists() else ""
                yield from (Row(test, "ok") for test in re.findall(r"^\[ +OK \] (\S+)", printed, re.MULTILINE))
                begun = re.findall(r"^\[ RUN +\] (\S+)", printed, re.MULTILINE)
                yield Row(begun[-1] if begun else name, "FAILED", str(error))
                return
        suites = json.loads(results.read_text())["testsuites"]
        if not suites:
            raise CheckFailedError("there are no such tests")
        for test in (test for suite in suites for test in suite["testsuite"]):
            title = f"{test['classname']}.{test['name']}" + ("" if size is None else f" {label(size)}")
            if failures := test.get("failures"):
                first = " ".join(failures[0]["failure"].split()[1:])
                yield Row(title, "FAILED", f"{len(failures)} failures, the first: {first[:160]}")
            else:
                yield Row(title, "skipped" if test["result"] == "SKIPPED" else "ok", test.get("report", ""))

    def sanitizer(self, tool: str) -> Iterator[Row]:
        name = f"compute-sanitizer {tool}"
        program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        if program is None or self.rehearsal:
            yield Row(name, "skipped", "it needs a GPU" if self.rehearsal else "it is not installed")
            return
        # We ask for things that may be refused, such as peer access, and deal with the answer.
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        if tool == "racecheck":
            options += ["--kernel-name", "kns=ortrain"]
        try:
            self.run(name, [program, *options, TESTS, f"--gtest_filter=Steps.OnOneDevice/{self.precision}"], 40)
        except CheckFailedError:
            log = self.file_for(name, ".out")
            if not log.exists() or "Device not supported" not in log.read_text(errors="replace"):
                raise
            yield Row(name, "skipped", "this machine does not allow it")
        else:
            yield Row(name, "ok")

    def warnings_of(self, name: str) -> str:
        return "".join(f"\n{line}" for line in re.findall("warning: .*", self.file_for(name, ".err").read_text()))

    def profile(self, name: str, model: str, size: Size) -> dict[str, Any]:
        shape = ["--batch", str(size[0]), "--size", "x".join(map(str, size[1:])), "--precision", self.precision]
        timing = ["--run", "--steps", "1"] if self.rehearsal else ["--run", "--steps", "10", "--autotune"]
        command = [ORTRAIN, "profile", model, "--devices", "cuda:0", *shape, *timing, "--json"]
        return dict(json.loads(self.run(name, command, 90)))

    def our_step(self, size: Size) -> Iterator[Row]:
        name = f"ortrain {label(size)}"
        result = self.profile(name, self.model, size)
        self.ours[size] = seconds, memory = result["step_seconds"], result["devices"][0]["planned_bytes"]
        detail = f"{figures(seconds, memory)}; predicted {1e3 * result['predicted_seconds']:.2f} ms"
        yield Row(name, "ok", detail + self.warnings_of(name), size == self.sizes[0])

    def training(self, gpus: int) -> Iterator[Row]:
        """What users run: from PNG files, with rotation and zoom, at the headline's size on each GPU."""
        samples, height, width = self.sizes[0]
        cells = self.scratch / "cells"
        if not cells.exists():
            side = str(max(height, width))
            self.run("new cells", [ORTRAIN, "new", "cells", "--out", str(cells), "--count", "128", "--side", side], 60)
        name = f"train from PNG files on {gpus} GPU{'s' * (gpus > 1)}"
        data = ["--images", str(cells / "images"), "--masks", str(cells / "masks"), "--crop", f"{height}x{width}"]
        recipe = ["--augment", "flip,rot90,rotate,zoom,brightness,contrast", "--loss", "bce+dice"]
        length = ["--batch", str(samples * gpus), "--steps", "3" if self.rehearsal else "200"]
        devices = ["--devices", ",".join(f"cuda:{gpu}" for gpu in range(gpus)), "--precision", self.precision]
        out = ["--out", str(self.scratch / f"run-{gpus}"), "--json"]
        result = json.loads(self.run(name, [ORTRAIN, "train", self.model, *data, *recipe, *length, *devices, *out], 90))
        seconds, wait, loss = result["step_seconds"], result["data_wait"], result["loss"]
        detail = f"{1e3 * seconds:.2f} ms, {samples * gpus / seconds:.0f} samples/s, loss {loss:.3f}"
        detail += f"; waited for data {100 * wait:.0f}% of the time (aim {100 * MOST_DATA_WAIT:.0f}%)"
        has_learnt = self.rehearsal or loss < 0.7  # It starts at about 1.4.
        verdict = "FAILED" if not has_learnt else "ok" if wait <= MOST_DATA_WAIT else "missed"
        yield Row(name, verdict, detail + self.warnings_of(name), True)

    def torch(self, name: str, mode: str, size: Size, *options: str, channels: int = 1) -> dict[str, Any] | None:
        """None if the GPU is too small for PyTorch."""
        device = "cpu" if self.rehearsal else "cuda"
        shape = map(str, [size[0], channels, *size[1:]])
        command = [sys.executable, str(HERE / "torch_step.py"), mode, device, self.precision, *shape, *options]
        try:
            return dict(json.loads(self.run(name, command, 180).splitlines()[-1]))
        except CheckFailedError:
            if "OutOfMemoryError" in self.file_for(name, ".err").read_text(errors="replace"):
                return None
            raise

    def torch_step(self, size: Size, mode: str) -> Iterator[Row]:
        """It has the GPU to itself, while it compiles and tunes too."""
        name = f"PyTorch {mode} {label(size)}"
        result = self.torch(name, mode, size)
        if result is None:
            yield Row(name, "skipped", "PyTorch runs out of memory")
            return
        detail, verdict = figures(result["seconds"], result["bytes"]), "ok"
        if size in self.ours:
            speed, share = result["seconds"] / self.ours[size][0], self.ours[size][1] / result["bytes"]
            detail += f"; ours is {speed:.2f}x as fast (aim {SPEED_TARGETS[mode]})"
            detail += f" in {share:.2f} of it (aim {MEMORY_TARGET})"
            verdict = "ok" if speed >= SPEED_TARGETS[mode] and share <= MEMORY_TARGET else "missed"
        yield Row(name, verdict, detail, size == self.sizes[0])

    def other_network(self, network: str, shape: tuple[int, ...]) -> Iterator[Row]:
        """Its kernels are also tried against the CPU's, as those of any new shape are."""
        size = (shape[0], *shape[2:])
        name = f"{network} {label(size)}"
        exporting = ["--network", network, "--folder", str(self.scratch)]
        theirs = self.torch(f"{name}, PyTorch", "eager", size, *exporting, channels=shape[1])
        if theirs is None:
            yield Row(name, "skipped", "PyTorch runs out of memory")
            return
        ours = self.profile(name, str(self.scratch / f"{network}.onnx"), size)
        seconds, memory = ours["step_seconds"], ours["devices"][0]["planned_bytes"]
        speed = theirs["seconds"] / seconds
        detail = f"{figures(seconds, memory)}; {speed:.2f}x as fast as eager PyTorch"
        detail += f" in {memory / theirs['bytes']:.2f} of its memory"
        yield Row(name, "ok" if speed >= 1 else "missed", detail + self.warnings_of(name))

    def against_torch(self, size: Size) -> Iterator[Row]:
        """Large tensors get other engines than those that the CPU can check."""
        name = f"gradients against PyTorch {label(size)}"
        folder = self.scratch / label(size)
        folder.mkdir()
        shutil.copy(self.model, folder)
        samples = [noisy_squares(index, size[1], size[2]) for index in range(size[0])]
        (folder / "pixels").write_bytes(b"".join(samples))
        for index, pixels in enumerate(samples):
            write_png(folder / f"images/{index}.png", pixels, size[2])
            write_png(folder / f"masks/{index}.png", pixels.translate(bytes(128) + b"\xff" * 128), size[2])
        data = ["--images", str(folder / "images"), "--masks", str(folder / "masks"), "--batch", str(size[0])]
        descent = ["--loss", "bce", "--optimizer", "sgd", "--lr", "1", "--steps", "1", "--out", str(folder / "run")]
        devices = ["--devices", "cuda:0", "--precision", self.precision, "--json"]
        loss = json.loads(self.run(f"{name}, ours", [ORTRAIN, "train", self.model, *data, *descent, *devices], 90))
        result = self.torch(name, "compare", size, "--folder", str(folder))
        if result is None:
            yield Row(name, "skipped", "PyTorch runs out of memory")
            return
        ours, mixed, loss_error = result["ours"], result["mixed"], abs(loss["loss"] / result["loss"] - 1)
        detail = f"loss off by {loss_error:.1e}, gradients by {ours['all']:.1e} (PyTorch's own by {mixed['all']:.1e})"
        detail += f", {ours['worst']} by {ours['one']:.1e} ({mixed['one']:.1e})"
        holds = loss_error <= LOSS_TOLERANCE and all(
            ours[key] <= GRADIENT_SLACK * mixed[key] + LOSS_TOLERANCE for key in ("all", "one")
        )
        yield Row(name, "ok" if holds else "FAILED", detail, True)

    def checks(self) -> Iterator[tuple[str, Iterator[Row]]]:
        """The most telling first, in case time runs out. Each has a process, since a GPU's faults are sticky."""
        has_torch = importlib.util.find_spec("torch") is not None

        def with_torch(name: str, rows: Iterator[Row]) -> tuple[str, Iterator[Row]]:
            return name, rows if has_torch else iter([Row(name, "skipped", f"{sys.executable} has no PyTorch")])

        def rival(size: Size, mode: str) -> tuple[str, Iterator[Row]]:
            return with_torch(f"PyTorch {mode} {label(size)}", self.torch_step(size, mode))

        headline, *others = self.sizes
        yield "versions", self.versions()
        yield "kernels", self.tests(f"Kernels.*/{self.precision}:Steps.*/{self.precision}", 90)
        yield f"ortrain {label(headline)}", self.our_step(headline)
        yield rival(headline, "eager")
        for gpus in sorted({1, self.gpus}):
            yield "train from PNG files", self.training(gpus)
        for size in self.sizes[:2]:
            yield with_torch(f"gradients against PyTorch {label(size)}", self.against_torch(size))
        for precision in sorted({"fp32", "tf32", "bf16", "fp16"} - {self.precision}):
            yield f"kernels in {precision}", self.tests(f"Kernels.*/{precision}:Steps.*/{precision}", 90)
        for pattern in ("Trials.*", "KernelParts.*", "KernelLimits.*", "Collectives.*", "StepsOfAllKinds.*"):
            yield pattern, self.tests(pattern, 90)
        yield rival(headline, "compiled")
        yield rival(headline, "reduce-overhead")
        for network, shape in (REHEARSAL_NETWORKS if self.rehearsal else NETWORKS).items():
            yield with_torch(network, self.other_network(network, shape))
        yield "measurements", self.tests("Measured.*", 120, self.sizes[:2][-1])
        for size in others:
            yield f"ortrain {label(size)}", self.our_step(size)
            yield rival(size, "eager")
        for tool in ("memcheck", "racecheck"):
            yield f"compute-sanitizer {tool}", self.sanitizer(tool)
        for size in others:
            yield rival(size, "compiled")
            yield rival(size, "reduce-overhead")


def label(size: Size) -> str:
    return f"{size[0]} x {'x'.join(map(str, size[1:]))}"


def figures(seconds: float, memory: int) -> str:
    return f"{1e3 * seconds:.2f} ms, {memory / (1 << 30):.2f} GiB"


def table(rows: list[Row]) -> str:
    """The headlines, then the failures, then the rest."""
    rows = sorted(rows, key=lambda row: (not row.is_headline, not row.is_headline and row.verdict != "FAILED"))
    width = max(len(row.check) for row in rows) + 2
    indent = "\n" + " " * (width + 9)
    return "\n".join(f"{row.check:<{width}}{row.verdict:<9}{indent.join(row.detail.splitlines())}" for row in rows)


def run_checks(checker: Checker) -> list[Row]:
    rows: list[Row] = []
    for name, check in checker.checks():
        try:
            rows.extend(check)
        except NoTimeError:
            rows.append(Row(name, "skipped", "no time was left for it; --minutes gives more"))
        except (CheckFailedError, OSError, ValueError, LookupError) as error:
            rows.append(Row(name, "FAILED", str(error)))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, default=Path("gpu-check-logs.tar.gz"), help="the archive to write")
    parser.add_argument("--minutes", type=float, default=9, help="checks that would take longer are skipped")
    parser.add_argument("--rehearsal", action="store_true", help="tiny sizes, for the tests' stand-in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        logs = Path(scratch) / "gpu-check-logs"
        logs.mkdir()
        rows = run_checks(Checker(logs, Path(scratch), options.rehearsal, 60 * options.minutes))
        failures = sum(row.verdict == "FAILED" for row in rows)
        report = f"{table(rows)}\n\n{failures} of {len(rows)} failed. This table and the logs are in {options.logs}.\n"
        if options.rehearsal:
            report += "This was a rehearsal: nothing ran on a GPU, and the figures mean nothing.\n"
        print(report, end="", flush=True)
        (logs / "table.txt").write_text(report)
        with tarfile.open(options.logs, "w:gz") as archive:
            archive.add(logs, logs.name)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
