"""Time a step of a random model of Qwen2.5-0.5B's shape, and the same with `generate` or with a pass for each episode.

python -m benchmark.gpu_check
"""

import sys
import tempfile
from pathlib import Path

import torch

from benchmark import random_model, speed_study

CASES = ("as it is", "without the shared sampler", "without packing in the update")


def main(shape: dict) -> None:
    with tempfile.TemporaryDirectory() as folder:
        speed_study.main(speed_study.Settings(CASES, random_model.save(Path(folder), shape)))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("error: there is no GPU here")
    main(random_model.QWEN_500M)
