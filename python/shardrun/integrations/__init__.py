"""What other libraries, and scripts written for DeepSpeed, ask of the engine."""
