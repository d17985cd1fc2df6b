import pytest

from bertpre.errors import UserError
from bertpre.training.cluster import cluster_resolver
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
