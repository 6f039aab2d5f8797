"""Three models of transformers, each sharded in a few lines and with no edit to its code."""
