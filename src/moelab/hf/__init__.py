"""moelab in transformers models. It needs the extra `hf`."""
