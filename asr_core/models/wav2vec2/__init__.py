"""wav2vec 2.0, XLS-R, HuBERT and WavLM: fine-tuning, pretraining, import and export."""
