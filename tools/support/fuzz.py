"""Fuzzes each reader of ours from a few valid inputs. A crash leaves its input in the build folder."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file


def seed_npy(folder: Path) -> None:
    for kind in ("<f2", ">f4", "<f8", "<i8", "|u1", "|b1"):
        np.save(folder / f"{kind[1:]}.npy", np.arange(6).reshape(2, 3).T.astype(kind))


def seed_safetensors(folder: Path) -> None:
    tensors: dict[str, NDArray[Any]] = {
        "a": np.ones((2, 3), np.float32),
        "b": np.zeros((), np.int64),
        "c": np.ones(0, np.float16),
    }
    save_file(tensors, folder / "all", {"format": "ampc.state"})


def seed_formulas(folder: Path) -> None:
    for index, text in enumerate(
        ["n * 2 // 3 % m - 1)", "min(floor(n / 2), max(ceil(sqrt(m)), -n ** 2)) <= float(1.5e3))"]
    ):
        (folder / str(index)).write_text(text, encoding="utf-8")


def seed_modules(folder: Path) -> None:
    for index, text in enumerate(
        [
            '$require(n <= m)\n%a = amp.slice %x : tensor<$(n // 2)x3x4xf32> -> tensor<$(m)xf32> // "$(\r\n',
            'func.func @f$1() { amp.assert %ok, $"\\"$(n / 3) $ \\$(m)" {a = #b<"[">} }',
            "#s = affine_set<(d0) : (d0 >= 0, d0 <= $(n + m))>" + "[{(<" * 31,
        ]
    ):
        (folder / str(index)).write_text(text, encoding="utf-8")


READERS: dict[str, tuple[str, Callable[[Path], None]]] = {
    "npy": ("fuzz-tensors", seed_npy),
    "safetensors": ("fuzz-tensors", seed_safetensors),
    "formulas": ("fuzz-formulas", seed_formulas),
    "symbolic": ("fuzz-symbolic", seed_modules),
    "nesting": ("fuzz-nesting", seed_modules),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev fuzz", description=__doc__)
    parser.add_argument("build", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--readers", nargs="+", choices=list(READERS), default=list(READERS))
    parser.add_argument("--seconds", type=int, default=600, help="for each reader (default: 600)")
    options = parser.parse_args()
    for reader in options.readers:
        program, seed = READERS[reader]
        corpus = options.build / "fuzz" / reader
        corpus.mkdir(parents=True, exist_ok=True)
        seed(corpus)
        flags = [f"-max_total_time={options.seconds}", "-timeout=10", "-verbosity=0", "-print_final_stats=1"]
        if subprocess.run([options.build / "bin" / program, *flags, corpus], cwd=corpus.parent, check=False).returncode:
            sys.exit(f"the {reader} reader failed; its input is in {corpus.parent}")


if __name__ == "__main__":
    main()
