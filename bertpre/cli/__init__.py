"""The command line: flags, then a config, then one library call, then print."""
