"""Other libraries' files and formats: SB3, RL Zoo, Minari and ONNX."""
