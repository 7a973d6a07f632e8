"""The tokenizer that transformers' AutoTokenizer builds, as a plain `tokenizers` object."""

from pathlib import Path

from tokenizers import Tokenizer

from sagetext.contract.errors import SagetextError


def build_with_transformers(folder: Path) -> Tokenizer:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        built = transformers.AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
    # What it raises depends on the class, and on which of its dependencies noticed.
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise SagetextError(
            f"transformers cannot load the tokenizer in {folder} ({cause}). "
            "Save it again with tokenizer.save_pretrained."
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    if not hasattr(built, "backend_tokenizer"):
        raise SagetextError(
            f"{folder} uses {type(built).__name__}, which exists only as Python code. "
            "Serve the model from your own Python, with the handler setting."
        )
    # The copy keeps the tokenizer as a file would, without what the class set on it since.
    return Tokenizer.from_str(built.backend_tokenizer.to_str())


def class_can_be_chosen(model_type: str) -> bool:
    """For some model types, transformers ignores the class that tokenizer_config.json names."""
    from transformers.models.auto import tokenization_auto

    overruled = getattr(tokenization_auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ())
    return model_type not in overruled
