"""The distribution. `conf/` and `recipes/` go into the wheel as data under `asr_core`."""

import re
import sys
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "asr_core/__init__.py").read_text())[0]

if sys.platform != "linux":
    sys.exit(f"asr-core needs Linux, not {sys.platform}: use a container or a virtual machine.")

setup(
    name="asr-core",
    version=VERSION,
    description="Speech-recognition recipes whose training runs do not die",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    classifiers=["Operating System :: POSIX :: Linux"],
    python_requires=">=3.10",
    packages=[*find_packages(include=["asr_core*"]), "asr_core.conf", "asr_core.recipes"],
    package_dir={"asr_core": "asr_core", "asr_core.conf": "conf", "asr_core.recipes": "recipes"},
    include_package_data=False,
    package_data={
        "asr_core": ["py.typed"],
        "asr_core.conf": ["*.yaml", "*/*.yaml"],
        "asr_core.recipes": ["*.sh", "*/*.py", "*/*.sh", "*/*.yaml", "*/*.md"],
    },
    install_requires=[
        "torch>=2.13",
        "av>=17,<19",  # 19 has no `metadata_errors`, and reads some files differently
        "babel>=2.12",
        "filelock>=3.12",
        "hydra-core>=1.3,<1.4",
        "icu4py>=1.1",  # Unicode's line breaking
        "ijson>=3.4",  # GigaSpeech's list
        "lhotse>=1.33,<2",
        "lilcom>=1.8",  # lhotse's stored features
        "matplotlib>=3.7",
        "numpy>=1.24",
        "omegaconf>=2.3,<2.4",
        "praatio>=6.2",
        "psutil>=5.9",
        "pyarrow>=15",
        "pyloudnorm>=0.1.1",  # lhotse normalises loudness with it
        "pysubs2>=1.8",
        "pyyaml>=6",
        "rapidfuzz>=3",
        "regex>=2023.10",
        "safetensors>=0.8",
        "scipy>=1.10",  # lhotse resamples with it
        "sentencepiece>=0.2",
        "soundfile>=0.12",
        "tabulate>=0.9",
        "tensorboard>=2.16",
        "tqdm>=4.66",
        "urllib3",  # lhotse imports it without declaring it
        "wcwidth>=0.3",
        "webvtt-py>=0.6",
        "xopen>=2",
    ],
    extras_require={
        "demo": ["espeakng-loader>=0.2.4"],  # GPL
        "faster-whisper": ["faster-whisper>=1.2,<2", "transformers>=5,<6"],
        "lora": ["peft>=0.18", "transformers>=5,<6"],
        "mlflow": ["mlflow-skinny>=2.12"],
        "normalizer": ["whisper-normalizer>=0.1.15,<0.2"],
        "onnx": ["onnx>=1.17", "onnxruntime>=1.20", "onnxscript>=0.5"],
        "pretrained": ["transformers>=5.27,<6"],
        "sweeps": [
            "hydra-joblib-launcher>=1.2,<1.4",
            "hydra-optuna-sweeper>=1.2,<1.4",
            "hydra-submitit-launcher>=1.2,<1.4",
        ],
        "wandb": ["wandb>=0.19"],
        "wav2vec2": ["transformers>=5,<6"],
        "whisper": ["transformers>=5,<6"],
        "dev": [
            "alembic",  # With flask, flask-cors and sqlalchemy, mlflow-skinny can run a server.
            "build",
            "flask",
            "flask-cors",
            "griffelib>=2,<3",
            "hypothesis",
            "import-linter>=2.18",
            "kaldi-native-io",
            "kaldialign",
            "mypy==2.5.0",
            "pytest>=9",
            "pytest-xdist",
            "ruff==0.17.8",
            "setuptools>=77",
            "sherpa-onnx",
            "sqlalchemy",
            "triton>=3.6,<3.8; sys_platform == 'linux'",  # a CUDA torch brings its own
            "zensical==0.1.6; python_version >= '3.11'",  # builds the manual's site
            "zensical<0.1; python_version < '3.11'",
        ],
    },
    entry_points={"console_scripts": ["asr = asr_core.cli.__main__:main"]},
)
