"""The image's libraries for Arm compile and run the kernels, in Debian's Arm Python under qemu."""

import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from llvmlite import binding

from sagetext.engine.kernels.library import machine_code
from sagetext.engine.kernels.processors import PROCESSORS
from sagetext.export.packages import Platform, _pins, _pip
from sagetext.models.sources.address import FolderSource
from sagetext.server.baking import bake
from sagetext.server.options import ServerOptions
from tests.engine.block_results import check_block_results
from tests.engine.encoder_results import TEXTS
from tests.fixtures.encoders import make_embedder
from tests.fixtures.kernels import check_results
from tests.fixtures.retrieval import reference_embedder

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def arm_root(tmp_path_factory):
    if missing := [name for name in ("qemu-aarch64", "mmdebstrap") if not shutil.which(name)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    root = tmp_path_factory.mktemp("arm") / "root"
    options = ["--variant=extract", "--architectures=arm64", "--include=python3,libstdc++6"]
    subprocess.run(["mmdebstrap", "--quiet", *options, "bookworm", root], check=True)
    _pip(root / "packages", Platform("3.11", arm=True), *_pins("requirements.txt", set()))
    yield root
    shutil.rmtree(root)


def run_on(core, arm_root, module, *arguments):
    python = ["qemu-aarch64", "-cpu", core, "-L", arm_root, arm_root / "usr/bin/python3.11"]
    return subprocess.run(
        [shutil.which(python[0]), *python[1:], "-m", f"tests.engine.{module}", *arguments],
        env={
            "PYTHONPATH": f"{ROOT}:{arm_root / 'packages'}",
            "PYTHONHOME": arm_root / "usr",
            "HOME": arm_root,
        },
        capture_output=True,
        text=True,
    )


def cross_compile(name):
    """LLVM takes a minute under qemu, so only one core's kernels are compiled there."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    (processor,) = (each for each in PROCESSORS if each.name == name)
    with patch.object(binding, "get_process_triple", lambda: "aarch64-unknown-linux-gnu"):
        machine_code(processor)


# Graviton 2's core, and one from before the dot product.
@pytest.mark.parametrize(
    ("core", "chosen"), [("neoverse-n1", "neon-dotprod"), ("cortex-a72", "neon")]
)
def test_arm_gives_transformers_results(arm_root, kernel_models, tmp_path, core, chosen):
    if chosen == "neon":
        cross_compile(chosen)
    blocks = arm_root / f"{core}.npz"
    ran = run_on(core, arm_root, "kernel_results", blocks, *kernel_models)
    assert ran.stdout.split() == [chosen], ran.stderr
    check_block_results(np.load(blocks))
    for folder, reference in kernel_models.items():
        check_results(np.load(folder.with_suffix(".npz")), reference)

    embedder, prepared = make_embedder(tmp_path / "model"), [tmp_path / "exact", tmp_path / "fast"]
    for out in prepared:
        bake(FolderSource(embedder), out, ServerOptions(task="embedding", precision=out.name))
    ran = run_on(core, arm_root, "encoder_results", tmp_path / "vectors.npy", *prepared)
    assert ran.returncode == 0, ran.stderr
    errors = abs(np.load(tmp_path / "vectors.npy") - reference_embedder(embedder).encode(TEXTS))
    assert errors[0].max() < 2e-5 < errors[1].max() < 0.03
