"""Checks ortrain on this machine's GPUs in under eight minutes, going on past failures, and prints one table.

It runs from the unpacked archive, needs no network, and compares with PyTorch if this Python has it.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ORTRAIN = str(HERE / "bin" / "ortrain")
TESTS = str(HERE / "bin" / "gpu_tests")
TOTAL_SECONDS = 465
SIZES = [(8, 64, 64), (16, 512, 512), (1, 2960, 5264)]
REHEARSAL_SIZES = [(2, 64, 48)]
# On an H100: how many times faster than each mode of PyTorch, and at most what share of its memory.
SPEED_TARGETS = {"eager": 1.5, "compiled": 1.15}
MEMORY_TARGET = 0.55

Size = tuple[int, int, int]


@dataclass
class Row:
    check: str
    verdict: str  # "ok", "FAILED", "skipped" or "missed": a target, which is no failure.
    detail: str = ""


class CheckFailedError(Exception):
    pass


def library_path() -> str:
    """Ours, the user's, and then the NVIDIA libraries that came with pip's wheels or with a toolkit."""
    wheels = [folder for place in sys.path for folder in sorted(Path(place).glob("nvidia/*/lib"))]
    folders = [HERE / "lib", os.environ.get("LD_LIBRARY_PATH", ""), *wheels, "/usr/local/cuda/lib64"]
    return ":".join(str(folder) for folder in folders if folder)


class Checker:
    def __init__(self, logs: Path, rehearsal: bool) -> None:
        self.logs = logs
        self.rehearsal = rehearsal
        self.deadline = time.monotonic() + TOTAL_SECONDS
        self.precision = "bf16"
        self.ours: dict[Size, tuple[float, int]] = {}

    def file_for(self, name: str, suffix: str) -> Path:
        return self.logs / (re.sub(r"\W+", "-", name) + suffix)

    def run(self, name: str, command: list[str], seconds: float, variables: dict[str, str] | None = None) -> str:
        """Gives the standard output. PyTorch keeps its own libraries; everything else gets ours."""
        seconds = min(seconds, self.deadline - time.monotonic())
        if seconds <= 1:
            raise CheckFailedError("no time was left for it")
        print(f"... {name}", file=sys.stderr, flush=True)
        environment = {"NCCL_SOCKET_IFNAME": "lo", **os.environ, **(variables or {})}
        if command[0] != sys.executable:
            environment["LD_LIBRARY_PATH"] = library_path()
        output, errors = self.file_for(name, ".out"), self.file_for(name, ".err")
        with output.open("w") as out, errors.open("w") as err:
            process = subprocess.Popen(command, env=environment, stdout=out, stderr=err, start_new_session=True)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise CheckFailedError(f"it had not ended after {seconds:.0f} s") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        if status != 0:
            last_lines = (errors.read_text(errors="replace") or output.read_text(errors="replace")).splitlines()[-1:]
            raise CheckFailedError(f"exit status {status}: {''.join(last_lines)[:160]}")
        return output.read_text(errors="replace")

    def versions(self) -> Iterator[Row]:
        listing = self.run("versions", [ORTRAIN, "devices"], 30)
        gpus = re.findall(r"^\s*cuda:\d.*", listing, re.MULTILINE)
        if gpus and "bf16" not in gpus[0]:
            self.precision = "fp16"
        yield Row("versions", "ok" if gpus else "FAILED", listing)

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

    def our_step(self, size: Size) -> Iterator[Row]:
        model = str(self.logs / "unet.onnx")
        self.run("new unet", [ORTRAIN, "new", "unet", "--out", model, "--overwrite"], 20)
        shape = ["--batch", str(size[0]), "--size", f"{size[1]}x{size[2]}", "--precision", self.precision]
        timing = ["--run", "--steps", "1"] if self.rehearsal else ["--run", "--steps", "10", "--autotune"]
        command = [ORTRAIN, "profile", model, "--devices", "cuda:0", *shape, *timing, "--json"]
        name = f"ortrain {label(size)}"
        result = json.loads(self.run(name, command, 60, {"ORTRAIN_CACHE": str(self.logs)}))
        self.ours[size] = seconds, memory = result["step_seconds"], result["devices"][0]["planned_bytes"]
        yield Row(name, "ok", f"{figures(seconds, memory)}; predicted {1e3 * result['predicted_seconds']:.2f} ms")

    def torch_command(self, size: Size, mode: str) -> list[str]:
        device = "cpu" if self.rehearsal else "cuda"
        return [sys.executable, str(HERE / "torch_step.py"), mode, device, self.precision, *map(str, size)]

    def warm_compiler(self, sizes: list[Size]) -> list[subprocess.Popen[bytes]]:
        """Fills torch.compile's cache while the tests run, which measure nothing."""
        if importlib.util.find_spec("torch") is None:
            return []
        commands = (self.torch_command(size, "compiled") for size in sizes)
        return [
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)
            for command in commands
        ]

    def end_warming(self, processes: list[subprocess.Popen[bytes]]) -> Iterator[Row]:
        """Nothing else may use the GPU from here on."""
        deadline = min(self.deadline, time.monotonic() + 45)
        for process in processes:
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                yield Row("compiling for PyTorch", "skipped", "it took too long, and starts again below")

    def torch_step(self, size: Size, mode: str) -> Iterator[Row]:
        name = f"PyTorch {mode} {label(size)}"
        if importlib.util.find_spec("torch") is None:
            yield Row(name, "skipped", f"{sys.executable} has no PyTorch")
            return
        result = json.loads(self.run(name, self.torch_command(size, mode), 90).splitlines()[-1])
        detail = figures(result["seconds"], result["bytes"])
        if size not in self.ours:
            yield Row(name, "ok", detail)
            return
        speed, share = result["seconds"] / self.ours[size][0], self.ours[size][1] / result["bytes"]
        detail += (
            f"; ours is {speed:.2f}x as fast (aim {SPEED_TARGETS[mode]}) in {share:.2f} of it (aim {MEMORY_TARGET})"
        )
        yield Row(name, "ok" if speed >= SPEED_TARGETS[mode] and share <= MEMORY_TARGET else "missed", detail)

    def checks(self) -> Iterator[tuple[str, Iterator[Row]]]:
        """The most telling first, in case time runs out. Each has a process, since a GPU's faults are sticky."""
        sizes = REHEARSAL_SIZES if self.rehearsal else SIZES
        yield "versions", self.versions()
        warming = self.warm_compiler(sizes)
        for precision in ("fp32", "tf32", "bf16", "fp16"):
            yield f"kernels in {precision}", self.tests(f"Kernels.*/{precision}", 60)
            yield f"steps in {precision}", self.tests(f"Steps.*/{precision}", 45)
        for pattern in ("KernelParts.*", "KernelLimits.*", "Collectives.*", "StepsOfAllKinds.*"):
            yield pattern, self.tests(pattern, 90)
        yield "compiling for PyTorch", self.end_warming(warming)
        for size in sizes:
            yield f"ortrain {label(size)}", self.our_step(size)
            yield f"PyTorch eager {label(size)}", self.torch_step(size, "eager")
        yield "measurements", self.tests("Measured.*", 120, sizes[-1])
        for tool in ("memcheck", "racecheck"):
            yield f"compute-sanitizer {tool}", self.sanitizer(tool)
        for size in reversed(sizes):
            yield f"PyTorch compiled {label(size)}", self.torch_step(size, "compiled")


def label(size: Size) -> str:
    return f"{size[0]} x {size[1]}x{size[2]}"


def figures(seconds: float, memory: int) -> str:
    return f"{1e3 * seconds:.2f} ms, {memory / (1 << 30):.2f} GiB"


def table(rows: list[Row]) -> str:
    width = max(len(row.check) for row in rows) + 2
    indent = "\n" + " " * (width + 9)
    return "\n".join(f"{row.check:<{width}}{row.verdict:<9}{indent.join(row.detail.splitlines())}" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, default=Path("gpu-check-logs"), help="gets all that each check printed")
    parser.add_argument("--rehearsal", action="store_true", help="tiny sizes, for the tests' stand-in")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    for name, check in Checker(options.logs.resolve(), options.rehearsal).checks():
        try:
            rows.extend(check)
        except (CheckFailedError, OSError, ValueError, LookupError) as error:
            rows.append(Row(name, "FAILED", str(error)))
    failures = sum(row.verdict == "FAILED" for row in rows)
    report = f"{table(rows)}\n\n{failures} of {len(rows)} failed. The logs are in {options.logs}.\n"
    if options.rehearsal:
        report += "This was a rehearsal: nothing ran on a GPU, and the figures mean nothing.\n"
    (options.logs / "table.txt").write_text(report)
    print(report, end="")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
