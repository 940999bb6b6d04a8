"""The operations that take more than one instruction, such as `exp`."""
