"""Options that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

from sagetext.contract.errors import SagetextError

if TYPE_CHECKING:
    from sagetext.settings import Settings

Context = Annotated[
    list[str] | None,
    typer.Option("-c", "--context", metavar="KEY=VALUE", help="Override a setting, as in the CDK."),
]
Profile = Annotated[str | None, typer.Option(help="The AWS profile to use.")]
Region = Annotated[str | None, typer.Option(help="The AWS region to act in.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Url = Annotated[
    str | None, typer.Option(help="A stage URL, in place of the deployment in the settings.")
]
ApiKey = Annotated[
    str | None,
    typer.Option(
        "--api-key",
        "--token",
        envvar="SAGETEXT_API_KEY",
        help="The API key or the token to send. A token may also be in SAGETEXT_TOKEN.",
    ),
]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 picks one.")]
Model = Annotated[
    str | None, typer.Option(help="A Hub id, folder, .tar.gz or s3:// address to use instead.")
]
ModelName = Annotated[
    str | None, typer.Option(help="One of several models: main, or a NAME from [models.NAME].")
]
Precision = Annotated[str | None, typer.Option(help="exact, fast or small.")]
Template = Annotated[
    str | None, typer.Option(help='Makes each prompt from columns: "Classify: {text}".')
]
Chat = Annotated[
    bool | None, typer.Option(help="Send each prompt as a user's message. On for a chat model.")
]
RowOptions = Annotated[
    bool | None,
    typer.Option(help="Take columns such as seed for a row's options. On for JSON only."),
]
Encoding = Annotated[
    str | None, typer.Option(help="The file's, such as cp1252, if not UTF-8 or UTF-16.")
]


def read_settings(
    context: list[str] | None, model_name: str | None = None, **flags: str | None
) -> "Settings":
    """The settings in force here, as one model has them. A flag wins over `-c` and the file."""
    from pathlib import Path

    from sagetext.settings.file import find_settings_file, load_settings, parse_context

    given = {key: value for key, value in flags.items() if value is not None}
    # A path typed in a shell counts from the shell's folder, not from the settings file's.
    if "model" in given and Path(given["model"]).exists():
        given["model"] = str(Path(given["model"]).resolve())
    path, overrides = find_settings_file(), parse_context(context or [])
    if (
        model_name
        and not (own := load_settings(path, overrides).for_model(model_name)).names.is_main
    ):
        if given and own.is_guest and own.names.model not in own.deployment.models:
            raise SagetextError(
                f"{own.names.model} is one of `adapters`, and takes the main model's settings. "
                f"Leave out --{next(iter(given))}."
            )
        given = {f"models.{own.names.model}.{key}": value for key, value in given.items()}
    return load_settings(path, overrides | given).for_model(model_name)
