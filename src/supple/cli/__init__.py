"""The `supple` command: parse, call, print."""
