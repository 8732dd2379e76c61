"""The default search, stream and export, for an encoder with a CTC or a transducer head."""
