"""Records the versions and the card, and makes sure that the wheel is what gets imported."""

import importlib
import os
import platform
import sys
from pathlib import Path

import torch

from gpu_check.jobs import Job, save


def main(job: Job) -> None:
    facts = {
        "Python": platform.python_version(),
        "host": f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores",
        "PyTorch": f"{torch.__version__}, for CUDA {torch.version.cuda}",
    }
    save(job.result, facts)
    if job.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit("error: PyTorch finds no CUDA device. To try the check without one, see --simulator")
        card = torch.cuda.get_device_properties()
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
        facts["card"] = f"{card.name}, sm_{card.major}{card.minor}, {free:.0f} of {total:.0f} GiB free"
        facts["cuDNN"] = str(torch.backends.cudnn.version())
    save(job.result, facts)

    from ampc._native import library

    if Path(library.__file__).parents[2] != Path(__file__).parents[2]:
        sys.exit(f"error: ampc was imported from {Path(library.__file__).parents[1]}, and not from the wheel")
    library.library()
    for name in ("transformers", "torchvision", "pytest"):
        facts[name] = importlib.import_module(name).__version__
    save(job.result, facts)


if __name__ == "__main__":
    main(Job.from_command_line())
