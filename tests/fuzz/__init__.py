"""The differential fuzzer: Hypothesis draws a program, which must compute the same compiled as it does eagerly."""
