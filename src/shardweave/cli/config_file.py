"""`--config`: a TOML file whose settings become the defaults of a command's flags."""

from pathlib import Path

import typer

from shardweave.errors import UsageError
from shardweave.toml_files import read_settings

_RIVALS = (("steps", "epochs"), ("epochs", "steps"))


def use_as_defaults(context: typer.Context, path: Path | None) -> None:
    if path is None:
        return
    flags = {flag.name: flag for flag in context.command.params if flag.name and not flag.is_eager}
    spellings = {spelt: name for name in flags for spelt in (name, name.replace("_", "-"))}
    defaults: dict[str, object] = {}
    for key, value in read_settings(path, spellings).items():
        name = spellings[key]
        if name in defaults:
            raise UsageError(f"{path} sets {name} twice. Delete one of them.")
        if not isinstance(value, bool | int | float | str):
            raise UsageError(
                f"{path}: {key} cannot be {value!r}. Give it what its flag would take."
            )
        try:
            # As text, so that 2.5 is no more a whole number here than after a flag.
            defaults[name] = flags[name].process_value(context, str(value))
        except typer.BadParameter as error:
            raise UsageError(f"{path}: {key} is wrong. {error.message}") from None
    context.default_map = defaults


def overridden(context: typer.Context) -> dict[str, None]:
    """Settings of the file that give way to another flag, as `steps` does to --epochs."""

    def is_flag(name: str) -> bool:
        source = context.get_parameter_source(name)
        return source is not None and source.name == "COMMANDLINE"

    return {loser: None for winner, loser in _RIVALS if is_flag(winner) and not is_flag(loser)}
