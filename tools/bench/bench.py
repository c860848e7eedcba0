"""Races ortrain on the CPU against PyTorch, ONNX Runtime and OpenVINO, in turn and in processes of their own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TORCH_PEERS = ["eager", "channels-last", "compiled"]
ONNX_PEERS = ["onnxruntime", "openvino"]
PEERS = TORCH_PEERS + ONNX_PEERS
LAYERS_SHOWN = 10

Command = list[object]


@dataclass(frozen=True)
class Row:
    network: str
    shape: tuple[int, ...]  # Channels first.

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape[2:]))

    @property
    def name(self) -> str:
        return f"{self.network}-{self.shape[0]}x{self.size}"


ROWS = [
    Row("unet", (8, 1, 64, 64)),
    Row("unet", (4, 1, 256, 256)),
    Row("unet", (1, 1, 1024, 1024)),
    Row("resnet", (4, 3, 256, 256)),
    Row("volume", (1, 1, 64, 64, 64)),
    Row("keras", (8, 3, 64, 64)),
    *(Row(name, (2, 3, 256, 256)) for name in ("mobile", "convnext", "transformer", "shuffle", "diffusion")),
    Row("nnunet", (2, 1, 40, 56, 40)),
]


class RunFailed(Exception):
    pass


def run(command: Command) -> dict[str, Any]:
    """The JSON that the command prints, and its peak resident memory."""
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            errors.seek(0)
            lines = errors.read().strip().splitlines()
            raise RunFailed(lines[-1] if lines else f"status {os.waitstatus_to_exitcode(status)}")
    return {**json.loads(output), "peak_bytes": usage.ru_maxrss * 1024}


def peak_flops(threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "peak"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, HERE / "peak.cpp", "-o", program], check=True)
        return float(run(["env", f"OMP_NUM_THREADS={threads}", program])["flops_per_second"])


class Race:
    def __init__(self, options: argparse.Namespace, row: Row, mode: str, folder: Path) -> None:
        self.options, self.row, self.mode = options, row, mode
        self.file = folder / f"{row.name}-{mode}.onnx"
        run(self.peer("export"))

    def peer(self, name: str) -> Command:
        common: Command = [name, "--file", self.file, "--shape", *self.row.shape, *self.timing()]
        if name in ONNX_PEERS:
            return [sys.executable, HERE / "onnx_peer.py", *common]
        return [sys.executable, HERE / "torch_peer.py", *common, "--network", self.row.network, "--mode", self.mode]

    def sizes(self) -> Command:
        return ["--size", self.row.size, "--batch", self.row.shape[0]]

    def timing(self) -> Command:
        return ["--steps", self.options.steps, "--threads", self.options.threads]

    def contestants(self) -> dict[str, Command]:
        ours = [self.options.ortrain, "profile", self.file, *self.sizes()]
        ours += ["--mode", self.mode, "--run", "--json", "--steps", self.options.steps]
        threads = self.options.threads
        commands = {"ortrain": [*ours, "--threads", threads, "--devices", "cpu:0"]}
        splits = {"rows": "spatial"} | ({"samples": "data"} if self.row.shape[0] > 1 else {})
        launcher = [self.options.mpirun, "-n", 2, "--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
        for by, strategy in splits.items() if threads % 2 == 0 and not self.options.one_device else ():
            split = [*ours, "--strategy", strategy]
            commands[f"two devices by {by}"] = [*split, "--threads", threads, "--devices", "cpu:0,cpu:1"]
            if self.mode == "train":
                commands[f"two ranks by {by}"] = [*launcher, *split, "--threads", threads // 2, "--devices", "cpu:0"]
        peers = [name for name in self.options.peers if self.mode == "infer" or name in TORCH_PEERS]
        return commands | {name: self.peer(name) for name in peers}

    def measure(self) -> dict[str, dict[str, Any]]:
        """Each contestant's median round. Rounds take turns, so that a spell of load falls on all alike."""
        commands = self.contestants()
        rounds: dict[str, list[dict[str, Any]]] = {name: [] for name in commands}
        for _ in range(self.options.rounds):
            for name in list(rounds):
                try:
                    rounds[name].append(run(commands[name]))
                except RunFailed as failure:
                    if name not in self.options.peers:
                        raise
                    print(f"  {name} did not finish: {failure}")
                    del rounds[name]
        return {name: sorted(runs, key=lambda r: r["step_seconds"])[len(runs) // 2] for name, runs in rounds.items()}

    def print_layers(self, ours: dict[str, Any], peak: float) -> None:
        summary = run([self.options.ortrain, "inspect", self.file, "--json", *self.sizes()])
        # The summary counts the forward pass; training adds two gradients of the same cost.
        passes = 3 if self.mode == "train" else 1
        flops = {layer["name"]: layer["flops"] * passes for layer in summary["layers"]}
        layers = sorted(ours["seconds_by_layer"].items(), key=lambda layer: -layer[1])
        total = sum(seconds for _, seconds in layers)
        print(f"  {'share':>7}{'ms':>9}{'of peak':>9}  layer")
        for name, seconds in layers if self.options.all_layers else layers[:LAYERS_SHOWN]:
            rate = flops.get(name, 0) / max(seconds, 1e-9) / peak
            print(f"  {seconds / total:>7.1%}{1e3 * seconds:>9.2f}{rate:>9.0%}  {name}")


def print_results(results: dict[str, dict[str, Any]]) -> None:
    print(f"  {'':<22}{'seconds':>9}{'ratio':>8}{'peak MiB':>10}{'predicted':>11}")
    for name, result in results.items():
        ratio = result["step_seconds"] / results["ortrain"]["step_seconds"]
        predicted = f"{result['predicted_seconds']:>11.3f}" if "predicted_seconds" in result else ""
        print(
            f"  {name:<22}{result['step_seconds']:>9.3f}{ratio:>8.2f}{result['peak_bytes'] / 2**20:>10.0f}{predicted}"
        )


def summary(results: dict[str, dict[str, Any]], mode: str) -> list[str]:
    """A mode's cells in the table of docs/performance.md."""
    ours = results["ortrain"]
    leads = {name: results[name]["step_seconds"] / ours["step_seconds"] for name in PEERS if name in results}
    time = f"{1e3 * ours['step_seconds']:.0f} ms"
    if not leads:
        return [time, "", ""]
    fastest = min(leads, key=leads.__getitem__)
    if mode == "train":
        last = f"{ours['peak_bytes'] / results[fastest]['peak_bytes']:.2f}"
    else:
        last = f"{leads['onnxruntime']:.1f}x" if "onnxruntime" in leads else ""
    return [time, f"{leads[fastest]:.1f}x, {fastest}", last]


def parse_options() -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    for name, choices in (("rows", [row.name for row in ROWS]), ("modes", ["train", "infer"]), ("peers", PEERS)):
        parser.add_argument(f"--{name}", nargs="*", choices=choices, default=choices, help="default: all")
    parser.add_argument("--steps", type=count, default=5, help="timed steps of a run, after one to warm up")
    parser.add_argument("--rounds", type=count, default=1, help="runs of each contestant")
    parser.add_argument("--threads", type=count, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--all-layers", action="store_true", help=f"not only the {LAYERS_SHOWN} slowest")
    parser.add_argument("--one-device", action="store_true", help="leave out two logical devices and two ranks")
    parser.add_argument("--ortrain", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--mpirun", required=True, help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    peak = peak_flops(options.threads)
    print(f"{options.threads} threads; measured peak {peak / 1e9:.0f} GFLOP/s")
    print("Layers are rated by the direct method's arithmetic, so Winograd's can pass 100% of the peak.")
    table = []
    with tempfile.TemporaryDirectory() as folder:
        for row in (row for row in ROWS if row.name in options.rows):
            cells = {"train": ["", "", ""], "infer": ["", "", ""]}
            for mode in options.modes:
                print(f"\n{row.name}, {mode}", flush=True)
                race = Race(options, row, mode, Path(folder))
                results = race.measure()
                print_results(results)
                race.print_layers(results["ortrain"], peak)
                cells[mode] = summary(results, mode)
            table.append(f"| `{row.name}` | {' | '.join(cells['train'] + cells['infer'])} |")
    print("\n| Row | Training step | Lead | Memory, against that peer's | Inference | Lead | Lead over ONNX Runtime |")
    print("| --- " * 7 + "|", *table, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except RunFailed as failure:
        sys.exit(f"bench: {failure}")
