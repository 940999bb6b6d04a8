"""The Fourier transform."""
