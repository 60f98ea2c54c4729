"""Element types, quantization and tensor files."""
