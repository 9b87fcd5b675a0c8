"""`python -m shardweave` is the `shardweave` command."""

from shardweave.cli import main

main()
