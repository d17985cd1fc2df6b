import json
import os

import pytest

from bertpre.errors import UserError
from bertpre.train.discovery import cluster_resolver, count_workers
from tests.helpers import SAMPLE, succeeds


@pytest.fixture
def srun(monkeypatch):
    def in_job(nodes, tasks_per_node, tasks, rank, **more):
        step = {"STEP_NODELIST": nodes, "STEP_TASKS_PER_NODE": tasks_per_node}
        for name, value in (step | {"STEP_NUM_TASKS": tasks, "PROCID": rank} | more).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return in_job


def test_slurm_ranks_follow_the_node_list_and_not_the_alphabet(srun):
    srun("node[9-10],a1", "2,1(x2)", 4, 2, JOB_ID=401)
    resolver = cluster_resolver(gpus=0)
    expected = ["node9:20016", "node9:20017", "node10:20016", "a1:20016"]
    assert (resolver.cluster_spec().as_dict(), resolver.task_id) == ({"worker": expected}, 2)


def test_tasks_that_would_each_take_a_nodes_gpus_are_refused(srun):
    srun("node1", "8", 8, 0)
    with pytest.raises(UserError, match="--ntasks-per-node=1"):
        cluster_resolver(gpus=8)


def test_a_dry_run_counts_the_workers_and_does_not_wait_for_them(srun, tmp_path):
    srun("localhost", "4", 4, 0)
    done = succeeds("pretrain", "--dry_run", input_file=SAMPLE, output_dir=tmp_path)
    assert "on each of 4 workers" in done.out


@pytest.mark.parametrize(
    ("nodes", "hosts"),
    [
        ("gpu[01-02]-ib", "gpu01-ib gpu02-ib"),
        ("r[1-2]n[08,10-11].lan", "r1n08.lan r1n10.lan r1n11.lan r2n08.lan r2n10.lan r2n11.lan"),
        ("a-1,b[099-100]x,c[7]", "a-1 b099x b100x c7"),
    ],
)
def test_host_lists_may_have_suffixes_and_several_ranges(srun, nodes, hosts):
    count = len(hosts.split())
    srun(nodes, f"1(x{count})", count, 0, JOB_ID=0)
    workers = cluster_resolver(gpus=0).cluster_spec().job_tasks("worker")
    assert workers == [f"{host}:20000" for host in hosts.split()]


@pytest.mark.parametrize("nodes", ["a[1,b", "a1],b", "a[x-y]", "a[1-2-3]", "a[2-1]", "a,"])
def test_a_broken_host_list_is_explained(srun, nodes):
    srun(nodes, "1(x2)", 2, 0)
    with pytest.raises(UserError, match="Set TF_CONFIG"):
        cluster_resolver(gpus=0)


@pytest.mark.parametrize(
    ("task_input", "is_own_group", "workers"),
    [
        pytest.param("/dev/pts/3", False, 1, id="typed into srun --pty bash"),
        pytest.param("pipe:[71]", False, 4, id="a second srun from that shell"),
        pytest.param("/dev/pts/3", True, 4, id="srun --pty bertpre"),
    ],
)
def test_only_tasks_that_run_the_command_are_waited_for(
    srun, monkeypatch, task_input, is_own_group, workers
):
    task = os.getpgrp() if is_own_group else os.getpgrp() + 1
    srun("node1", "4", 4, 0, PTY_PORT=40000, TASK_PID=task)
    monkeypatch.setattr(os, "readlink", {f"/proc/{task}/fd/0": task_input}.get)
    assert count_workers(cluster_resolver(gpus=0)) == workers


def test_a_shell_that_a_container_hides_is_taken_to_be_interactive(srun):
    srun("node1", "4", 4, 0, PTY_PORT=40000, TASK_PID=2**31)
    assert cluster_resolver(gpus=8) is None


def resolve(monkeypatch, own, **counts):
    cluster = {job: [f"{job}{i}:20000" for i in range(n)] for job, n in counts.items()}
    config = {"cluster": cluster, "task": {"type": own, "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    return cluster_resolver(gpus=0)


@pytest.mark.parametrize(
    ("own", "counts", "named"),
    [
        ("evaluator", {"worker": 2, "evaluator": 1}, "evaluator"),
        ("evaluator", {"worker": 1}, "evaluator"),
        ("worker", {"worker": 2, "evaluator": 1}, "evaluator"),
        ("worker", {"worker": 1, "ps": 1}, "ps"),
        ("ps", {"ps": 1}, "ps"),
        ("worker", {"worker": 1, "master": 1}, "master"),
        ("chief", {"chief": 2}, "chief, chief"),
    ],
)
def test_tasks_that_do_not_train_in_step_are_refused_by_name(monkeypatch, own, counts, named):
    with pytest.raises(UserError, match=f"TF_CONFIG has .*{named}"):
        resolve(monkeypatch, own, **counts)


def test_a_chief_counts_as_a_worker_and_a_lone_task_needs_no_cluster(monkeypatch):
    assert count_workers(resolve(monkeypatch, "worker", chief=1, worker=2, ps=0)) == 3
    assert resolve(monkeypatch, "master", master=1) is None
