"""One module per command. Each defines `SETTINGS_GROUPS`, `add_arguments(parser)` and `run(args, settings)`."""
