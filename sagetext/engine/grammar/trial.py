"""A script that compiles one grammar in a process of its own, before the server does.

llguidance cannot be interrupted, and a long enough chain of references overflows its stack. Here
either one ends only this process. The script imports nothing of sagetext, so that it starts fast.

It reads a JSON object on stdin, and writes one with `lark` or `error`, or exits with `TOO_SLOW`.
"""

import json
import os
import sys
import threading
import time
from typing import Any

TOO_SLOW = 3
# Far less than a server thread has, so that whatever fits here also fits there.
_STACK_BYTES = 2**20


class _ByteTokenizer:
    """Stands in for the model's tokenizer, which would take longer to load than the trial takes."""

    bos_token_id = None
    eos_token_id = 256

    def __init__(self, special_tokens: list[str], size: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)]
        self.tokens += [text.encode() for text in ("<end>", *special_tokens)]
        self.special_token_ids = list(range(256, len(self.tokens)))
        self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _compile(task: dict[str, Any]) -> dict[str, str]:
    import llguidance
    from llguidance.gbnf_to_lark import any_to_lark

    lark = task["source"]
    if task["kind"] == "regex":
        lark = f"start: /{llguidance.regex_to_lark(lark, 'dw')}/" if lark else 'start: ""'
    elif task["kind"] == "grammar":
        try:
            lark = any_to_lark(lark)
        # The converter raises plain Exceptions.
        except Exception as error:
            return {"error": f"It has no Lark rule named start, and is not GBNF either: {error}"}
    # Only a grammar that gives tokens by number needs a vocabulary of the true size.
    stand_in = _ByteTokenizer(task["special_tokens"], task["vocab_size"] if "<[" in lark else 0)
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(stand_in), slices=[])
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(tokenizer, lark, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return {"error": matcher.get_error()} if matcher.is_error() else {"lark": lark}


def main() -> None:
    task = json.load(sys.stdin)
    sys.path[:] = task["import_path"]
    if hasattr(os, "nice"):
        os.nice(5)
    threading.stack_size(_STACK_BYTES)
    worker = threading.Thread(target=lambda: print(json.dumps(_compile(task)), flush=True))
    # Processor time, so that a busy machine does not refuse what an idle one takes.
    deadline = time.process_time() + task["seconds"]
    worker.start()
    while worker.is_alive():
        if time.process_time() > deadline:
            os._exit(TOO_SLOW)
        worker.join(0.02)


if __name__ == "__main__":
    main()
