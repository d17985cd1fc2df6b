"""Finds the other workers of a run, from TF_CONFIG or from Slurm."""

import json
import os
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver as slurm

from bertpre.errors import UserError


def cluster_resolver(gpus: int) -> Any:
    """For a worker that sees this many GPUs. None if it is the only one."""
    if text := os.environ.get("TF_CONFIG"):
        return _from_tf_config(text)
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:  # set inside `srun` alone
        return _from_slurm(gpus)
    return None


def count_workers(resolver: Any) -> int:
    return sum(map(len, resolver.cluster_spec().as_dict().values())) if resolver else 1


def _from_tf_config(text: str) -> Any:
    try:
        content = json.loads(text)
        members = sum(map(len, content["cluster"].values()))
        content["cluster"][content["task"]["type"]][int(content["task"]["index"])]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(
            'TF_CONFIG is not like {"cluster": {"worker": ["host:port", ...]}, '
            '"task": {"type": "worker", "index": 0}}. Mend it, or unset it.'
        ) from None
    return tf.distribute.cluster_resolver.TFConfigClusterResolver() if members > 1 else None


def _from_slurm(gpus: int) -> Any:
    """TensorFlow's own resolver sorts hosts as text, so it puts node10's rank on node9."""
    try:
        hosts = slurm.expand_hostlist(os.environ["SLURM_STEP_NODELIST"])
        tasks = slurm.expand_tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"])
        places = [(host, i) for host, n in zip(hosts, tasks, strict=True) for i in range(n)]
        rank = int(os.environ["SLURM_PROCID"])
        _, local_rank = places[rank]
    except (ValueError, LookupError) as error:
        raise UserError(
            f"Slurm's description of this job cannot be read ({error}). Set TF_CONFIG instead."
        ) from None
    are_gpus_dealt = {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"} & os.environ.keys()
    shares_gpus = max(tasks) > 1 and gpus > 1 and not are_gpus_dealt
    if shares_gpus or int(os.environ.get("SLURM_LOCALID", local_rank)) != local_rank:
        raise UserError(
            "A worker takes every GPU of its node, and ranks go node by node. "
            "Give srun --ntasks-per-node=1."
        )
    first_port = 20000 + int(os.environ.get("SLURM_JOB_ID", "0")) % 400 * 16  # jobs share nodes
    spec = tf.train.ClusterSpec({"worker": [f"{host}:{first_port + i}" for host, i in places]})
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        spec, task_type="worker", task_id=rank, num_accelerators={"GPU": gpus}
    )
