"""A model package: the Marketplace's GPT-2 XL, or the one that `model_package` names."""

from sagetext.contract.errors import SagetextError
from sagetext.infra.backends.base import Backend, StackMaker, refuse_settings
from sagetext.infra.hosting import Container
from sagetext.settings import Settings
from sagetext.settings.hosted_model import ENGINE_SETTINGS, STARTER_MODEL

_GPT2_PACKAGE = "model-package/gpt-2-1584040650-de7f6ab78d68d7fdf5f4f39a559d05ac"
_GPT2_ACCOUNTS = {
    "ap-northeast-1": "977537786026",
    "ap-northeast-2": "745090734665",
    "ap-south-1": "077584701553",
    "ap-southeast-1": "192199979996",
    "ap-southeast-2": "666831318237",
    "ca-central-1": "470592106596",
    "eu-central-1": "446921602837",
    "eu-north-1": "136758871317",
    "eu-west-1": "985815980388",
    "eu-west-2": "856760150666",
    "eu-west-3": "843114510376",
    "sa-east-1": "270155090741",
    "us-east-1": "865070037744",
    "us-east-2": "057799348421",
    "us-west-1": "382657785993",
    "us-west-2": "594846645681",
}
# GPT-2 XL has 6 GB of weights, and PyTorch holds a second copy while it loads them.
_GPT2_MEMORY_GIB = 16


class Marketplace(Backend):
    name = "marketplace"
    unread = ENGINE_SETTINGS | {"precision", "task", "image", "hub_token_secret"}

    def _container(self, settings: Settings, build_stack: StackMaker) -> Container:
        if settings.model.partition("@")[0] != STARTER_MODEL.partition("@")[0]:
            refuse_settings(settings, "a model package holds its own weights, so it", {"model"})
        package = settings.model_package or _gpt2_package(settings.region)
        _check_package(package, settings.region)
        if package.endswith(_GPT2_PACKAGE):
            _check_gpt2_fits(settings)
        return Container(model_package=package)

    def warnings(self, settings: Settings) -> list[str]:
        if settings.model_package and not settings.model_package.endswith(_GPT2_PACKAGE):
            return [
                f"/{settings.resource} works only if this model package takes the GPT-2 package's "
                "format. POST /predict sends it any JSON."
            ]
        return [
            "The marketplace backend serves GPT-2 XL. The account must first subscribe to "
            '"GPT-2 XL - Text generation" in AWS Marketplace, whose fee is not in the estimate.'
        ]


def _gpt2_package(region: str | None) -> str:
    if region not in _GPT2_ACCOUNTS:
        raise SagetextError(
            f"region: the GPT-2 package is not offered in {region or 'an unnamed region'}. Set "
            f"model_package to its ARN, or region to one of {', '.join(_GPT2_ACCOUNTS)}."
        )
    return f"arn:aws:sagemaker:{region}:{_GPT2_ACCOUNTS[region]}:{_GPT2_PACKAGE}"


def _check_package(arn: str, region: str | None) -> None:
    parts = arn.split(":", 5)
    if len(parts) < 6 or parts[2] != "sagemaker" or not parts[5].startswith("model-package/"):
        raise SagetextError(
            f"model_package: {arn!r} is not a model package. Use the form "
            "arn:aws:sagemaker:REGION:ACCOUNT:model-package/NAME."
        )
    if region and parts[3] != region:
        raise SagetextError(
            f"model_package: this package is in {parts[3]}, and the deployment in {region}. "
            "Use the listing's ARN for the deployment's region."
        )


def _check_gpt2_fits(settings: Settings) -> None:
    instance = settings.instance
    if instance.graviton:
        problem = f"dates from before Graviton hosting, so it has no build for {instance.name}"
    elif instance.memory_gib is not None and instance.memory_gib < _GPT2_MEMORY_GIB:
        problem = (
            f"is GPT-2 XL, which needs {_GPT2_MEMORY_GIB} GiB of memory, and {instance.name} has "
            f"{instance.memory_gib}"
        )
    else:
        return
    raise SagetextError(
        f'instance_type: the Marketplace package {problem}. Use "ml.m4.2xlarge", as its own '
        "notebook does."
    )
