"""Examples in the form that google-research/bert's run_pretraining.py reads."""

from pathlib import Path

import tensorflow as tf

from bertpre.dataset.batches import Batches
from bertpre.errors import TrainingError


def write_tfrecord(batches: Batches, path: Path, needs_label: bool) -> tuple[int, int]:
    """One pass over `batches`, which hold one pair a sequence. Counts those written and left out.

    The format has no way to say that a pair has no NSP label.
    """
    count = left_out = 0
    with tf.io.TFRecordWriter(str(path)) as writer:
        for batch in batches.one_pass(256):
            whole_numbers = {
                "input_ids": batch.token_ids,
                "input_mask": batch.sequence_ids,
                "segment_ids": batch.type_ids,
                "masked_lm_positions": batch.mlm_positions,
                "masked_lm_ids": batch.mlm_targets,
                "next_sentence_labels": batch.nsp_labels,
            }
            wanted = (batch.nsp_weights if needs_label else batch.sequence_ids)[:, 0].nonzero()[0]
            left_out += int(batch.sequence_ids[:, 0].sum()) - len(wanted)
            for row in wanted:
                example = tf.train.Example()
                features = example.features.feature
                for name, values in whole_numbers.items():
                    features[name].int64_list.value.extend(values[row].tolist())
                features["masked_lm_weights"].float_list.value.extend(
                    batch.mlm_weights[row].tolist()
                )
                writer.write(example.SerializeToString())
                count += 1
    read_back = sum(len(records) for records in tf.data.TFRecordDataset(str(path)).batch(4096))
    if read_back != count:
        raise TrainingError(f"{path} holds {read_back:,} of {count:,} examples. Is the disk full?")
    return count, left_out
