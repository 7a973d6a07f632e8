"""`sagetext verify`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from sagetext.cli import terminal
from sagetext.cli.options import (
    ApiKey,
    Context,
    Encoding,
    Json,
    Model,
    ModelName,
    Profile,
    Region,
    Url,
    read_settings,
)
from sagetext.cli.target import client_for
from sagetext.contract.attributes import PURPOSE_HEADER, TEST_PURPOSE
from sagetext.contract.tasks import TASKS

# 1 is any command's error, and 2 is a wrong option.
DIFFERS = 3


def verify(
    file: Annotated[
        Path | None,
        typer.Argument(help="Your prompts, dialogues or recorded replies: text, JSON or CSV."),
    ] = None,
    model: Model = None,
    precision: Annotated[
        str | None, typer.Option(help="What to expect of the deployment: exact, fast or small.")
    ] = None,
    length: Annotated[int, typer.Option(min=1, help="New tokens to compare in each case.")] = 24,
    repetition_penalty: Annotated[
        float | None, typer.Option(min=0.001, max=1000, help="Apply this on both sides.")
    ] = None,
    saved_defaults: Annotated[
        bool | None,
        typer.Option(
            help="Apply the model's generation_config.json locally. Default: the setting."
        ),
    ] = None,
    recorded_only: Annotated[
        bool, typer.Option("--recorded-only", help="Compare with the recorded replies alone.")
    ] = False,
    encoding: Encoding = None,
    as_json: Json = False,
    model_name: ModelName = None,
    url: Url = None,
    api_key: ApiKey = None,
    context: Context = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Check that the deployed model answers as yours does in transformers. Exits 3 if not.

    Example: sagetext verify prompts.txt --model ./my-model
    """
    from sagetext.models.folder import ModelFiles
    from sagetext.models.sources.address import S3Source
    from sagetext.verify.case_file import read_cases
    from sagetext.verify.cases import Plan
    from sagetext.verify.run import verify_deployment
    from sagetext.verify.summary import summary

    settings = read_settings(context, model_name, model=model, precision=precision)

    def fetch() -> ModelFiles:
        from sagetext.account.aws.session import open_session
        from sagetext.models.fetch import fetch_model

        source = settings.source
        if not any(isinstance(part, S3Source) for part in (source, source.base)):
            return fetch_model(source, settings.task)
        session = open_session(settings, profile=profile, region=region)
        return fetch_model(source, settings.task, s3_client=session.boto.client("s3"))

    plan = Plan(
        model=settings.model,
        cases=read_cases(file, encoding) if file else None,
        task=TASKS[settings.task],
        precision=settings.precision,
        persona=settings.persona,
        length=length,
        max_prompt_tokens=settings.max_prompt_tokens,
        repetition_penalty=repetition_penalty,
        saved_defaults=settings.saved_defaults if saved_defaults is None else saved_defaults,
        generation=settings.generation.stated,
    )
    with client_for(url, api_key, context, profile, region, settings.names.model) as client:
        client.http.headers[PURPOSE_HEADER] = TEST_PURPOSE
        report = verify_deployment(client, plan, None if recorded_only else fetch)
    terminal.write_text((json.dumps(report.as_json()) if as_json else summary(report)) + "\n")
    if not report.passed:
        raise typer.Exit(DIFFERS)
