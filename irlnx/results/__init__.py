"""What the fitting functions return, and how it is shown."""
