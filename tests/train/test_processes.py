"""Real processes: signals, the lock, and two workers on loopback."""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
import safetensors.numpy

from tests.helpers import (
    ROOT,
    SAMPLE,
    SMALL,
    assert_same_weights,
    last_weights,
    records,
    refusal,
    succeeds,
    wait_until,
)


def pretrain(run, *pauses):
    """The command that made `trained`. It is suspended after the steps in `pauses`."""
    callback = f"tests.train.child:Pause(steps={list(pauses)})" if pauses else ""
    return [
        "pretrain",
        *SMALL,
        f"--input_file={SAMPLE}",
        f"--output_dir={run}",
        f"--callbacks={callback}",
    ]


@pytest.fixture
def start():
    """Runs commands in turn in one process, since starting TensorFlow takes longer than any."""
    with contextlib.ExitStack() as stack:

        def in_turn(commands, output, variables=None):
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.train.child", json.dumps(commands)],
                cwd=ROOT,
                env=os.environ | (variables or {}),
                stdout=subprocess.DEVNULL,
                stderr=output,
                encoding="utf-8",
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield in_turn


@contextlib.contextmanager
def while_paused(process):
    wait_until(lambda: os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG), process)
    yield
    process.send_signal(signal.SIGCONT)


def test_ctrl_c_then_kill_then_the_same_command_gives_the_same_weights(trained, tmp_path, start):
    run = tmp_path / "My Drive" / "실행,1"
    process = start([pretrain(run, 15), pretrain(run, 25, 40)], subprocess.PIPE)
    with while_paused(process):
        assert "Another process is working" in refusal(*pretrain(run))
        process.send_signal(signal.SIGINT)
    errors = "".join(itertools.takewhile(lambda x: "Resuming" not in x, process.stderr))
    assert re.search(r"Stopped by SIGINT, and saved step 1\d\..*\n\[exit 130\]", errors)
    assert not any(word in errors for word in ["Traceback", "I0000", "W0000", "oneDNN", "WARNING"])
    assert "budget spent" in (run / "report.html").read_text("utf-8")

    with while_paused(process):
        process.stderr.close()  # as after `2>&1 | head`, which must not end the run
    with while_paused(process):
        process.kill()
    process.wait()
    assert records(run, "train")[-1]["step"] == 35
    assert "Resuming from step 30" in succeeds(*pretrain(run)).err
    assert_same_weights(last_weights(run), last_weights(trained))
    logged = [record["step"] for record in records(run, "train")]
    assert logged == sorted(set(logged))


def cluster_variables():
    """Of one cluster, as `srun --ntasks=2` tells the first worker, and TF_CONFIG the second."""
    for job in range(os.getpid(), os.getpid() + 400):  # the job's number chooses the ports
        ports = [20000 + job % 400 * 16 + rank for rank in (0, 1)]
        with contextlib.suppress(OSError):
            for port in ports:
                socket.create_server(("127.0.0.1", port)).close()
            break
    slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_PROCID": "0"}
    slurm |= {"SLURM_STEP_NODELIST": "localhost", "SLURM_JOB_ID": str(job)}
    cluster = {"worker": [f"localhost:{port}" for port in ports]}
    config = {"cluster": cluster, "task": {"type": "worker", "index": 1}}
    return slurm, {"TF_CONFIG": json.dumps(config)}


def test_two_workers_match_one_process_through_a_sigterm_and_notice_a_kill(
    trained, tmp_path, start
):
    run, logs = tmp_path / "run", [tmp_path / "chief.log", tmp_path / "other.log"]
    first = pretrain(run, 5, 45)
    commands = [first, first, [*first, "--num_train_steps=80"]]
    with logs[0].open("w") as one, logs[1].open("w") as two:
        chief, other = map(start, [commands] * 2, (one, two), cluster_variables())
    with while_paused(chief):
        other.terminate()
    with while_paused(chief):
        other.kill()
    code = chief.wait(timeout=120)
    said = [log.read_text("utf-8") for log in logs]
    assert [re.findall(r"\[exit (\d+)\]", x) for x in said] == [["143", "0", "1"], ["143", "0"]]
    assert (code, "Another worker has stopped" in said[0]) == (1, True)
    (stopped_at,) = {re.search(r"Stopped by SIGTERM, and saved step (\d+)\.", x)[1] for x in said}
    assert all(f"Resuming from step {stopped_at}," in x for x in said)

    assert (run / "export" / "model.safetensors").exists()
    assert_same_weights(last_weights(run), last_weights(trained), 1e-3)
    found, expected = ({x["step"]: x for x in records(y, "train")}[40] for y in (run, trained))
    for name in ("tokens", "mlm_loss", "gradient_norm"):  # Muon would hide a gradient's scale
        assert found[name] == pytest.approx(expected[name], rel=1e-4)

    found, expected = (
        safetensors.numpy.load_file(x / "checkpoints" / "step-00000040" / "optimizer.safetensors")
        for x in (run, trained)
    )
    assert_same_weights(found, expected, 1e-4)
    assert all(found[name].dtype == x.dtype for name, x in expected.items())
    # A weight is not divided, and the token table is most of so small a model.
    held = [int(re.search(r"\[holds (\d+)\]", x)[1]) for x in said]
    table, whole = (f(x.size for x in expected.values()) for f in (max, sum))
    assert held == pytest.approx([2 * table, whole - 2 * table], abs=10)
