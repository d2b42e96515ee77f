"""One module a subcommand, named after it: `run_command.py` is `partita run`.

Each has a docstring whose first line is its help, `add_arguments(parser)` and `run(arguments) -> int`.
All are imported for `--help`, so each imports what is slow inside `run`.
"""
