"""Real processes: signals, the lock, and two workers on loopback."""

import json
import os
import signal
import socket

import pytest

from bertpre.run import Run
from tests.helpers import (
    SAMPLE,
    SMALL,
    assert_same_weights,
    last_weights,
    records,
    refusal,
    start,
    succeeds,
    wait_until,
)

pytestmark = pytest.mark.compiled


class Pause:
    """A callback that makes steps slow enough for a signal to land among them."""

    def on_log(self, event):
        import time

        time.sleep(0.15)


SLOW = "--callbacks=tests.training.test_processes:Pause"


def steps(run):
    return Run(run).checkpoints.steps()


def test_ctrl_c_then_kill_then_the_same_command_gives_the_same_weights(tmp_path):
    run = tmp_path / "My Drive" / "실행,1"
    command = ["pretrain", *SMALL, SLOW, f"--input_file={SAMPLE}", f"--output_dir={run}"]
    process = start(*command)
    wait_until(lambda: steps(run), process)
    process.send_signal(signal.SIGSTOP)
    assert "Another process is working" in refusal(*command)
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    errors = process.communicate()[1]
    assert process.returncode == 130
    assert f"Stopped by SIGINT, and saved step {steps(run)[-1]}." in errors
    assert "budget spent" in (run / "report.html").read_text("utf-8")
    assert not any(word in errors for word in ["Traceback", "I0000", "W0000", "oneDNN", "WARNING"])

    process = start(*command)
    process.stderr.close()  # as after `2>&1 | head`, which must not end the run
    process.stderr = None
    wait_until(lambda: '"step": 35' in (run / "metrics.jsonl").read_text(), process)
    process.kill()
    process.communicate()
    assert "Resuming from step 30" in succeeds(*command).err
    succeeds("pretrain", *SMALL, input_file=SAMPLE, output_dir=tmp_path / "whole")
    assert_same_weights(last_weights(run), last_weights(tmp_path / "whole"))
    logged = [record["step"] for record in records(run, "train")]
    assert logged == sorted(set(logged))


def two_slurm_tasks(command):
    """As `srun --ntasks=2` starts them on one node. The job's number chooses the ports."""
    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}
    job |= {"SLURM_STEP_NODELIST": "localhost", "SLURM_JOB_ID": str(os.getpid())}
    return [start(*command, env=os.environ | job | {"SLURM_PROCID": rank}) for rank in "01"]


def two_workers(command):
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        cluster = {"worker": [f"127.0.0.1:{x.getsockname()[1]}" for x in (one, two)]}
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in (0, 1)
    ]
    return [start(*command, env=os.environ | {"TF_CONFIG": config}) for config in configs]


def test_two_workers_match_one_process_through_a_sigterm_and_a_kill(tmp_path):
    run, alone = tmp_path / "run", tmp_path / "alone"
    command = [
        "pretrain",
        *SMALL,
        "--hidden_dropout_prob=0",
        "--optimizer=sgd",
        "--learning_rate=0.1",
    ]
    command += [f"--input_file={SAMPLE}", SLOW]
    succeeds(*command, output_dir=alone)
    command.append(f"--output_dir={run}")
    workers = []
    try:
        workers = two_workers(command)
        wait_until(lambda: steps(run), workers[0])
        workers[1].terminate()
        for worker in workers:
            errors = worker.communicate(timeout=60)[1]
            assert worker.returncode == 143, errors
            assert f"saved step {steps(run)[-1]}." in errors

        workers = two_workers(command)
        wait_until(lambda: 30 in steps(run), workers[0])
        workers[1].kill()
        errors = workers[0].communicate(timeout=60)[1]
        assert workers[0].returncode == 1
        assert "Another worker has stopped" in errors

        workers = two_slurm_tasks(command)
        outputs = [worker.communicate(timeout=120) for worker in workers]
        assert [worker.returncode for worker in workers] == [0, 0], outputs
    finally:
        for worker in workers:
            worker.kill()
    assert (run / "export" / "model.safetensors").exists()
    assert_same_weights(last_weights(run), last_weights(alone), 1e-5)
    assert records(run, "train")[-1]["tokens"] == records(alone, "train")[-1]["tokens"]
