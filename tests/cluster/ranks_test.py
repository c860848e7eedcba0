"""Several ranks on this machine, started as users start them."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

ORTRAIN = os.environ["ORTRAIN"]
MPIRUN = [os.environ["MPIRUN"], "--oversubscribe", "--allow-run-as-root"]
OVER_TCP = ["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"]
# Shared memory unless a test asks otherwise, whatever networks the machine has.
os.environ.update(OMPI_MCA_pml="ob1", OMPI_MCA_btl="sm,self")
# They would run every kernel again on every rank, and leave their verdicts in the user's cache.
os.environ.update(ORTRAIN_GPU_TRIALS="0")


def run(*command):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=300, check=False)


def ranks_writing_to(folder):
    """The process ids of the ranks whose command names the folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            words = (process / "cmdline").read_text(errors="replace").split("\0")
        except OSError:
            continue
        if words[0] == ORTRAIN and str(folder) in words:
            found.append(int(process.name))
    return found


class Ranks(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.folder = Path(scratch.name)
        run(ORTRAIN, "new", "unet", "--out", cls.folder / "unet.onnx", "--filters", 4, "--depth", 2).check_returncode()
        run(ORTRAIN, "new", "cells", "--out", cls.folder / "cells", "--count", 6).check_returncode()

    def train(self, out, steps, *options):
        data = ["--images", self.folder / "cells/images", "--masks", self.folder / "cells/masks", "--crop", "32x32"]
        recipe = ["--batch", 3, "--loss", "bce+dice", "--optimizer", "sgd", "--lr", 0.05, "--steps", steps, "--json"]
        return [ORTRAIN, "train", self.folder / "unet.onnx", *data, *recipe, "--out", self.folder / out, *options]

    def loss(self, *command):
        result = run(*command)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertTrue(result.stdout.startswith("{"), result)
        return json.loads(result.stdout)["loss"]

    def start_until_saved(self, out, **environment):
        command = [*MPIRUN, "-n", 2, *self.train(out, 1_000_000, "--checkpoint-every", 2, "--strategy", "data")]
        with (self.folder / f"{out}.log").open("w") as log:
            job = subprocess.Popen(map(str, command), env=os.environ | environment, stdout=log, stderr=log)
        self.addCleanup(job.terminate)
        self.wait_until_written(job, self.folder / out / "last.onnx")
        return job

    def wait_until_written(self, job, file):
        deadline = time.monotonic() + 120
        while not file.exists():
            self.assertTrue(job.poll() is None and time.monotonic() < deadline, f"{file.name} was not written")
            time.sleep(0.02)

    def test_every_strategy_gives_the_answer_of_one_device(self):
        expected = self.loss(*self.train("alone", 3))
        for strategy, launch, options in [
            ("data", ["-n", 2], []),
            ("spatial", ["-n", 3, *OVER_TCP], []),
            ("layers", ["-n", 2], []),
            ("grid", ["-n", 2], ["--devices", "cpu:0,cpu:1"]),
            ("auto", ["-n", 2], ["--devices", "cpu:0,cpu:1", "--mesh", "2x2", "--memory", "340KiB"]),
        ]:
            with self.subTest(strategy):
                got = self.loss(*MPIRUN, *launch, *self.train(strategy, 3, "--strategy", strategy, *options))
                self.assertAlmostEqual(got, expected, delta=2e-4)

    def test_ranks_that_lower_only_some_of_their_fellows_give_the_answer_of_one_device(self):
        # The last batch of an epoch is smaller, so the weights move to a program with other twins.
        options = ["--batch", 4, "--dropout", 0.2, "--val-split", 0.2]
        expected = self.loss(*self.train("few", 3, *options))
        for name, more in [("many", []), ("tiled", ["--memory", "340KiB"])]:
            with self.subTest(name):
                got = self.loss(*MPIRUN, "-n", 4, *self.train(name, 3, "--strategy", "data", *options, *more))
                self.assertAlmostEqual(got, expected, delta=2e-4)

    @unittest.skipUnless("STAND_IN" in os.environ, "needs the CUDA toolkit")
    def test_ranks_of_stand_in_gpus_give_the_answer_of_one_device(self):
        # The command takes its plug-ins from ../lib.
        command, libraries = self.folder / "bin/ortrain", self.folder / "lib"
        command.parent.mkdir()
        libraries.mkdir()
        shutil.copy(ORTRAIN, command)
        shutil.copy(os.environ["STAND_IN"], libraries)
        shutil.copy(os.environ["MPI_PLUGIN"], libraries)
        expected = self.loss(*self.train("cpu", 3))
        for strategy, ranks, devices in [
            ("data", 3, "cuda:0"),
            ("spatial", 2, "cuda:0,cuda:1"),
            ("layers", 2, "cuda:0"),
            ("grid", 2, "cuda:1,cuda:2"),
        ]:
            with self.subTest(strategy):
                options = ["--strategy", strategy, "--devices", devices, "--precision", "fp32"]
                got = self.loss(*MPIRUN, "-n", ranks, command, *self.train(f"gpu-{strategy}", 3, *options)[1:])
                self.assertAlmostEqual(got, expected, delta=2e-4)
        twice = self.train("twice", 1, "--devices", "cuda:0,cuda:0")[1:]
        self.assertIn("are the same GPU", run(*MPIRUN, "-n", 2, command, *twice).stderr)

    def test_ranks_that_disagree_say_how(self):
        first, second = (self.train("odd", 2, "--momentum", momentum) for momentum in (0.5, 0.9))
        result = run(*MPIRUN, "-n", 1, *first, ":", "-n", 1, *second)
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("rank 0 has '--momentum 0.5', but rank 1 has '--momentum 0.9'", result.stderr)

    def test_a_killed_job_goes_on_with_another_number_of_ranks(self):
        job = self.start_until_saved("killed")
        os.kill(max(ranks_writing_to(self.folder / "killed")), signal.SIGKILL)
        self.assertNotEqual(job.wait(60), 0)
        # A run that has already passed its last step ends at once, and says where it stands.
        steps = json.loads(run(*self.train("killed", 1, "--resume")).stdout)["steps"] + 2
        resumed = self.loss(*MPIRUN, "-n", 3, *self.train("killed", steps, "--resume"))
        self.assertAlmostEqual(resumed, self.loss(*self.train("unbroken", steps)), delta=0.02)

    def test_a_file_that_one_rank_cannot_read_loses_no_training(self):
        # The ranks read copies of their own, and the second loses its masks.
        shutil.copytree(self.folder / "cells", self.folder / "second/cells")
        first = self.train("lost", 1_000_000, "--cache", 0, "--strategy", "data")
        first = [word.relative_to(self.folder) if "cells/" in str(word) else word for word in first]
        command = [
            *MPIRUN,
            "-n",
            1,
            "--wdir",
            self.folder,
            *first,
            ":",
            "-n",
            1,
            "--wdir",
            self.folder / "second",
            *first,
        ]
        job = subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        self.addCleanup(job.terminate)
        self.wait_until_written(job, self.folder / "lost/metrics.csv")
        shutil.rmtree(self.folder / "second/cells/masks")
        said = job.communicate(timeout=60)[1]
        self.assertIn("rank 1: ", said)
        self.assertIn("saved after step", said)
        saved = json.loads(run(*self.train("lost", 1, "--resume")).stdout)
        self.assertGreater(saved["steps"], 1)
        self.assertAlmostEqual(saved["loss"], self.loss(*self.train("intact", saved["steps"])), delta=0.02)

    def test_interrupted_ranks_wait_for_a_leader_whose_disk_is_slow(self):
        out = self.folder / "slow"
        command = [*MPIRUN, "-n", 2, *self.train("slow", 1_000_000, "--strategy", "data")]
        job = subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.addCleanup(job.terminate)
        self.wait_until_written(job, out / "metrics.csv")
        ranks = ranks_writing_to(out)
        self.addCleanup(signal.signal, signal.SIGIO, signal.signal(signal.SIGIO, signal.SIG_IGN))
        with contextlib.ExitStack() as leases:
            # A lease holds up whoever opens the file for writing, here the leader's draft of the model.
            for rank in ranks:
                draft = out / f".last.onnx.{rank}.partial"
                draft.touch()
                fcntl.fcntl(leases.enter_context(draft.open()), fcntl.F_SETLEASE, fcntl.F_RDLCK)
            os.kill(ranks[0], signal.SIGTERM)
            time.sleep(3)
            self.assertEqual(ranks_writing_to(out), ranks)
        job.wait(60)
        self.assertTrue((out / "last.onnx").exists())

    def test_a_hung_rank_ends_the_job(self):
        job = self.start_until_saved("hung", ORTRAIN_RANK_TIMEOUT="10")
        os.kill(max(ranks_writing_to(self.folder / "hung")), signal.SIGSTOP)
        self.assertNotEqual(job.wait(90), 0)
        self.assertIn("has waited 10 s for the other ranks", (self.folder / "hung.log").read_text())


if __name__ == "__main__":
    unittest.main()
