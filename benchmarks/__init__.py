"""Speed against peers and against irlnx's own passes. Run `python -m benchmarks --help`."""
