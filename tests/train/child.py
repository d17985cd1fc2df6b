"""What the processes of test_processes.py load. As a script, it runs several commands in turn."""

import functools
import json
import signal
import sys

from bertpre.cli.main import main


@functools.cache
def report_shards():
    """Has each worker say how many numbers of optimizer state it holds."""
    from bertpre.train.shards import Shards

    def reporting(self, *arguments, make=Shards.__init__):
        make(self, *arguments)
        held = sum(x.shape.num_elements() for x in self.updaters[0].slots().values())
        print(f"[holds {held}]", file=sys.stderr)

    Shards.__init__ = reporting


class Pause:
    """A callback that suspends its process after these steps, for the test to send a signal."""

    def __init__(self, steps=()):
        import tensorflow as tf

        # As in conftest.py: compiling would take longer than the run, and round otherwise.
        function = tf.function
        tf.function = lambda *args, **options: function(*args, **options | {"jit_compile": False})
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
        self._steps = steps
        report_shards()

    def on_log(self, event):
        if event.step in self._steps:
            signal.raise_signal(signal.SIGSTOP)


if __name__ == "__main__":
    for command in json.loads(sys.argv[1]):
        code = main(command)
        print(f"[exit {code}]", file=sys.stderr, flush=True)
    sys.exit(code)
