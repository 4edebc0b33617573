"""From a command line or a recipe to a running job: flags, exit codes, preflight and launch."""
