# The site's settings, for `python -m tools.manual`. Pages are named from the root of the checkout.
site_name: asr-core
site_description: Speech-recognition recipes whose training runs do not die
docs_dir: pages
extra_css: [docs/site.css]

theme:
  font: false  # The site loads nothing from another host.
  features: [content.code.copy, navigation.footer, navigation.indexes, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

nav:
  - Home: README.md
  - Contents: docs/README.md
  - Tutorials:
      - Your first model: docs/tutorials/first-model.md
      - Your own recordings: docs/tutorials/your-recordings.md
      - Fine-tuning: docs/tutorials/fine-tuning.md
      - Whisper: docs/tutorials/whisper.md
      - Your own architecture: docs/tutorials/your-architecture.md
      - A cluster: docs/tutorials/cluster.md
  - Coming from another toolkit: docs/guides/coming-from.md
  - Troubleshooting: docs/guides/troubleshooting.md
  - Guides:
      - Installation: docs/guides/install.md
      - Recipes and settings: docs/guides/recipes.md
      - Data:
          - Preparation: docs/guides/data.md
          - Public corpora and Parquet: docs/guides/corpora.md
          - Text normalisation: docs/guides/transcripts.md
          - Augmentation: docs/guides/augmentation.md
          - Forced alignment: docs/guides/alignment.md
          - Pseudo-labels: docs/guides/pseudo-labels.md
      - Training:
          - Batch size and OOM: docs/guides/batch-size.md
          - Resuming and changing a run: docs/guides/checkpoints.md
          - Optimizers and schedules: docs/guides/optimizers.md
          - Speed and mixed precision: docs/guides/speed.md
          - Multi-GPU training and SLURM: docs/guides/multi-gpu.md
          - Sweeps: docs/guides/sweeps.md
          - MLflow and W&B: docs/guides/trackers.md
      - Models:
          - Choose a model: docs/guides/choosing-a-model.md
          - Transducers (RNN-T): docs/guides/transducer.md
          - The Zipformer: docs/guides/zipformer.md
          - Streaming: docs/guides/streaming.md
          - LF-MMI: docs/guides/lf-mmi.md
          - Fine-tuning Parakeet, w2v-BERT and MMS: docs/guides/encoders.md
          - Fine-tuning Whisper: docs/guides/whisper.md
          - Fine-tuning wav2vec 2.0: docs/guides/wav2vec2.md
          - Pretraining: docs/guides/pretraining.md
      - Research:
          - Add a loss or an optimizer: docs/guides/research.md
          - Add a model family: docs/guides/model-families.md
          - Test a recipe under faults: docs/guides/drill.md
      - Using a model:
          - Decoding: docs/guides/decoding.md
          - Scoring: docs/guides/scoring.md
          - Transcription: docs/guides/transcription.md
          - Export and deployment: docs/guides/deploy.md
  - Reference:
      - Configuration keys: docs/reference/keys.md
      - Presets: docs/reference/presets.md
      - Commands: docs/reference/commands.md
      - Python interface:
          - docs/reference/python/README.md
          - docs/reference/python/trainer.md
          - docs/reference/python/launcher.md
          - docs/reference/python/losses.md
          - docs/reference/python/layers.md
          - docs/reference/python/models.md
          - docs/reference/python/models-conformer.md
          - docs/reference/python/models-whisper.md
          - docs/reference/python/features.md
          - docs/reference/python/data.md
          - docs/reference/python/corpora.md
          - docs/reference/python/tokenizer.md
          - docs/reference/python/inference.md
          - docs/reference/python/optim.md
          - docs/reference/python/errors.md
      - Manifest formats: docs/reference/manifests.md
      - Audio formats: docs/reference/audio.md
      - Output files and exit statuses: docs/reference/run-files.md
      - Fault handling: docs/reference/faults.md
  - Design:
      - Architecture: docs/design/architecture.md
      - The accelerated path: docs/design/accelerated-path.md
      - Results: docs/design/results.md
      - What has been run on a GPU: docs/design/gpu-status.md
  - Changelog: CHANGELOG.md
  - Contributing: CONTRIBUTING.md
