"""transformers' speech encoders under a CTC or transducer head, through its Auto classes.

Among them are Parakeet, w2v-BERT, MMS, wav2vec 2.0, XLS-R, HuBERT and WavLM.
"""
